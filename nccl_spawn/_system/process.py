"""One process, known by pid and start time so that a reused pid is never mistaken for it.

The guardian runs on this, without site-packages, which is why it does not use psutil.
"""

import io
import os
from contextlib import suppress
from typing import NamedTuple

_DEEPEST = 256


class Stat(NamedTuple):
    state: str
    parent: int
    group: int
    session: int
    born: int
    alive: bool
    forked: bool  # and has not called exec since


def read(pid: int, name: str) -> bytes:
    """A file of /proc/PID, or nothing if the process is gone or hidden."""
    try:
        with io.FileIO(f"/proc/{pid}/{name}") as file:  # `open` may be a test's mock
            return file.read()
    except (FileNotFoundError, ProcessLookupError, PermissionError):
        return b""


def stat_fields(pid: int, name: str = "stat") -> list[bytes]:
    """Those after the name, which may hold anything."""
    return read(pid, name).rpartition(b")")[2].split()


def stat(pid: int) -> Stat | None:
    fields = stat_fields(pid)
    if not fields:
        return None
    state = fields[0].decode()
    # A zombie that has other threads still holds its memory and devices.
    alive = state not in "ZX" or int(fields[17]) > 1
    parent, group, session = map(int, fields[1:4])
    return Stat(state, parent, group, session, int(fields[19]), alive, bool(int(fields[6]) & 0x40))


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

    def name(self) -> str:
        return os.fsdecode(read(self.pid, "comm")).strip()

    def argv(self) -> list[str]:
        return os.fsdecode(read(self.pid, "cmdline")).rstrip("\0 ").split("\0")

    def catches(self, signum: int, if_unlisted: bool = True) -> bool:
        return signum in self.caught(if_unlisted)

    def caught(self, if_unlisted: bool = True) -> frozenset[int]:
        """The signals for which it has a handler. gVisor does not list them."""
        return self._signals(b"SigCgt", if_unlisted)

    def ignored(self) -> frozenset[int]:
        return self._signals(b"SigIgn", False)

    def _signals(self, name: bytes, if_unlisted: bool) -> frozenset[int]:
        status = read(self.pid, "status")
        listed = status.partition(b"\n" + name + b":")[2].partition(b"\n")[0]
        mask = int(listed, 16) if listed else -1 if status and if_unlisted else 0
        return frozenset(bit + 1 for bit in range(64) if mask >> bit & 1)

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


def ancestors(process: Process) -> list[Process]:
    """Its parent first."""
    found: list[Process] = []
    while (now := process.stat()) and now.parent > 1 and len(found) < _DEEPEST:
        found.append(process := Process.of(now.parent))
    return found
