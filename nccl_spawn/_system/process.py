"""One process, known by pid and start time so that a reused pid is never mistaken for it.

The guardian runs on this, without site-packages, which is why it does not use psutil.
"""

import os
import select
from contextlib import suppress
from typing import NamedTuple

PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


class Stat(NamedTuple):
    state: str
    parent: int
    group: int
    session: int
    born: int
    alive: bool


def read(pid: int, name: str) -> bytes:
    """A file of /proc/PID, or nothing if the process is gone or hidden."""
    try:
        with open(f"/proc/{pid}/{name}", "rb", buffering=0) as file:
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def stat(pid: int) -> Stat | None:
    fields = read(pid, "stat").rpartition(b")")[2].split()
    if not fields:
        return None
    state = fields[0].decode()
    # A zombie that has other threads still holds its memory and devices.
    alive = state not in "ZX" or int(fields[17]) > 1
    return Stat(state, int(fields[1]), int(fields[2]), int(fields[3]), int(fields[19]), alive)


class Process(NamedTuple):
    pid: int
    born: int

    @staticmethod
    def of(pid: int) -> "Process":
        now = stat(pid)
        return Process(pid, now.born if now else -1)

    def stat(self) -> Stat | None:
        now = stat(self.pid)
        return now if now and now.born == self.born and now.alive else None

    def argv(self) -> list[str]:
        return os.fsdecode(read(self.pid, "cmdline")).rstrip("\0 ").split("\0")

    def pidfd(self) -> int | None:
        """A descriptor that is readable once the process ends; None if gone or unsupported."""
        try:
            fd = os.pidfd_open(self.pid)
        except (AttributeError, OSError):
            return None
        if self.stat():
            return fd
        os.close(fd)
        return None

    def send(self, *signums: int) -> None:
        import signal

        fd = self.pidfd() if hasattr(signal, "pidfd_send_signal") else None
        with suppress(ProcessLookupError, PermissionError):
            for signum in signums:
                if fd is not None:
                    signal.pidfd_send_signal(fd, signum)
                elif self.stat():
                    os.kill(self.pid, signum)
        if fd is not None:
            os.close(fd)


class Lifeline:
    """Waits for input on a descriptor, or for the end of the process at its other end.

    End-of-file alone would not do: the process's forked children hold the descriptor open.
    """

    def __init__(self, owner: Process, fd: int) -> None:
        self._owner = owner
        self._pidfd = owner.pidfd()
        self._poll = select.poll()
        for each in (fd, self._pidfd):
            if each is not None:
                self._poll.register(each, select.POLLIN)

    def wait(self, seconds: float | None = None) -> bool:
        """Return False if the process is gone. May return early."""
        if self._pidfd is None:
            self._poll.poll(1000 * (0.25 if seconds is None else seconds))
            return self._owner.stat() is not None
        ready = self._poll.poll(None if seconds is None else 1000 * seconds)
        return all(fd != self._pidfd for fd, _ in ready)


def entry_code(module: str) -> str:
    """Code for `python -c` that calls main() in one of our modules, whatever the folder holds."""
    return (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"{PACKAGE_ROOT!r} in sys.path or sys.path.append({PACKAGE_ROOT!r}); "
        f"from nccl_spawn.{module} import main; main()"
    )
