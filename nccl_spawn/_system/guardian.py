"""Starts, replaces and dismisses the process in guardian_main.py.

If its shell is killed together with the supervisor, the ranks stop, but their children may stay.
"""

import errno
import os
import signal
import socket
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .guardian_main import LONGEST_SWEEP, STARTED
from .interpreter import bare_environment, helper_code
from .pristine import copy, select, time
from .process import Process, read
from .sweep import Swept, sweep
from .tree import Marker, Tree

# The shell restarts a guardian that is killed. Its command line names neither Python nor the
# script, so that killing those by name spares it. The first shell exits at once, so that the
# guardian is not in the supervisor's tree. It reports a kill to the supervisor, which may be gone,
# so it ignores SIGPIPE too.
_SHELL = """trap '' HUP INT PIPE QUIT TERM USR1 USR2; cd /; exec 3<&0
for try in 1 2 3 4 5 6 7 8; do "$JOB_P" -S -c "$JOB_C" "$@" <&3; [ $? -gt 128 ] || break; done &"""
_MOST_STARTS = 100
_MOST_FAILED_STARTS = 3  # in a row. One proves nothing: it may have been killed as it started
_START_WAIT = 30.0
# gevent's would make it reap every child of the caller from then on, and lose their statuses.
_subprocess = copy("subprocess")
vars(_subprocess)["os"] = copy("os")


class Label(NamedTuple):
    """The end of a guardian's command line. By it `nccl-jobs` knows a job that does not answer."""

    job: int = 0  # its number among its launcher's. 0: this guards no job
    grace: int = 0
    is_command: int = 0
    nprocs: int = 0
    restarts: int = 0
    other_nodes: int = 0


class Guard(NamedTuple):
    """What the command line of a guardian's shell says."""

    shell: Process
    marker: Marker
    launcher: Process
    session: int
    label: Label

    @staticmethod
    def of(pid: int) -> "Guard | None":
        # The name first: reading the arguments of a process that is stuck in a driver can block.
        argv = Process(pid, 0).argv() if read(pid, "comm") == b"sh\n" else []
        marker, facts = Marker.guarded_by(argv[4:5]), argv[5:15]
        if not (
            marker and marker.is_random and len(facts) == 10 and all(map(str.isdecimal, facts))
        ):
            return None
        launcher, born, session, _, *label = map(int, facts)
        return Guard(Process.of(pid), marker, Process(launcher, born), session, Label(*label))


class Guardian:
    """A new marker, and the process that sweeps those who carry it if we die."""

    def __init__(self, *, watchdogs: bool, span: int = 1, label: Label | None = None) -> None:
        self.marker = Marker.new(span)
        self.tree = Tree(self.marker, os.getsid(0))
        self._watchdogs, self._label = watchdogs, label or Label()
        self._starts = self._failed_starts = 0
        self._start()

    def _start(self) -> None:
        self._starts += 1
        self._said, self._has_started = b"", False
        facts = (*Process.of(os.getpid()), os.getsid(0), *map(int, (self._watchdogs, *self._label)))
        program = {"JOB_P": sys.executable or "", "JOB_C": helper_code("_system.guardian_main")}
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                shell = _subprocess.Popen(
                    ["/bin/sh", "-c", _SHELL, "sh", self.marker.argument(), *map(str, facts)],
                    env={**bare_environment(), **program},
                    stdin=theirs.fileno(),
                    stdout=_subprocess.DEVNULL,
                    stderr=theirs.fileno(),
                    start_new_session=True,
                )
                if shell.wait() > 0:
                    raise BlockingIOError(errno.EAGAIN, "the guardian could not be started")
            except BaseException:
                ours.close()
                raise
        ours.setblocking(False)
        self._group, self._socket = shell.pid, ours

    def fileno(self) -> int:
        """Readable when is_there() has news."""
        return self._socket.fileno()

    def is_there(self) -> bool:
        """False once the guardian and its shell are both gone."""
        for _ in range(64):
            try:
                data = self._socket.recv(4096)
            except BlockingIOError:
                break
            except OSError:
                return False
            if not data:
                return False
            self._said = (self._said + data)[-4096:]
            self._has_started |= STARTED in data
        return True

    def replace(self) -> str | None:
        """Start another in place of one that is gone. If that is hopeless, return a warning."""
        self._failed_starts = 0 if self._has_started else self._failed_starts + 1
        lines = os.fsdecode(self._said).replace("\0", "").splitlines()
        reason = ([line for line in lines if "Error" in line] or lines or ["it ends at once"])[-1]
        if self._failed_starts < _MOST_FAILED_STARTS and self._starts < _MOST_STARTS:
            old = self._socket
            try:
                self._start()
            except OSError as error:
                reason = str(error)
            else:
                old.close()
                return None
        return (
            f"the guardian does not run ({reason}). If this process is killed, "
            "those that it started may stay"
        )

    def confirm(self) -> str | None:
        """Wait until it has started, for an owner with no loop. Return a warning if it will not."""
        while not self._has_started and self._wait(_START_WAIT):
            if not self.is_there() and (warning := self.replace()):
                return warning
        return None

    def sweep_and_dismiss(
        self,
        spare: Callable[[Process], bool] = lambda process: False,
        hurry: Callable[[], bool] = lambda: False,
    ) -> Swept:
        """If our own sweep fails, the guardian makes one before the error gets out."""
        with self._socket:
            try:
                swept = sweep(self.tree, spare, hurry)
            except BaseException:
                with suppress(OSError):
                    self._socket.shutdown(socket.SHUT_WR)
                deadline = time.monotonic() + LONGEST_SWEEP
                while self.is_there() and time.monotonic() < deadline:
                    time.sleep(0.02)  # even poll() can be what fails
                raise
            # While the socket is open the group has members, so its id has not been reused.
            if self.is_there():
                with suppress(ProcessLookupError):
                    os.killpg(self._group, signal.SIGKILL)
                self._wait(1, select.POLLRDHUP)
        return swept

    def _wait(self, seconds: float, event: int = select.POLLIN) -> bool:
        poll = select.poll()
        poll.register(self._socket, event)
        return bool(poll.poll(1000 * seconds))
