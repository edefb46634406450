"""Starts and dismisses the two small processes that stand by a job: guardian and relay."""

import errno
import os
import select
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from typing import Any

from .process import Process, entry_code
from .relay_main import RECORD, TAKEN
from .tree import Marker, Tree

# The shell restarts a guardian that is killed. Its command line names neither Python nor the
# script, so that killing those by name spares it. The first shell exits at once, so that the
# guardian is not in the supervisor's tree.
_SHELL = """trap '' HUP INT QUIT TERM USR1 USR2; cd /; exec 3<&0
for try in 1 2 3 4 5 6 7 8; do "$JOB_P" -IS -c "$JOB_C" "$@" <&3 && break; done &"""


class Guardian:
    """A new marker, and the process that sweeps those who carry it if we die."""

    def __init__(self, *, watchdogs: bool, span: int = 1) -> None:
        self.marker = Marker.new(span)
        self.tree = Tree(self.marker, os.getsid(0))
        self._watchdogs = watchdogs
        self._start()

    def _start(self) -> None:
        facts = (*Process.of(os.getpid()), os.getsid(0), int(self._watchdogs))
        ours, theirs = socket.socketpair()
        with theirs:
            try:
                shell = subprocess.Popen(
                    ["/bin/sh", "-c", _SHELL, "sh", self.marker.argument(), *map(str, facts)],
                    env={
                        **os.environ,
                        "JOB_P": sys.executable,
                        "JOB_C": entry_code("_system.guardian_main"),
                    },
                    stdin=theirs.fileno(),
                    stdout=subprocess.DEVNULL,
                    stderr=subprocess.DEVNULL,
                    start_new_session=True,
                )
                if shell.wait() > 0:
                    raise BlockingIOError(errno.EAGAIN, "the guardian could not be started")
            except BaseException:
                ours.close()
                raise
        self._group, self._socket = shell.pid, ours

    def fileno(self) -> int:
        """Readable once the guardian and its shell are both gone."""
        return self._socket.fileno()

    def replace(self) -> None:
        old = self._socket
        self._start()
        old.close()

    def dismiss(self) -> None:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        # While the socket is open the group has members, so its id has not been reused.
        if not poll.poll(0):
            with suppress(ProcessLookupError):
                os.killpg(self._group, signal.SIGKILL)
            poll.poll(1000)
        self._socket.close()


class Relay:
    def __init__(self, marker: Marker) -> None:
        facts = (*Process.of(os.getpid()), *marker)
        argv = [sys.executable, "-IS", "-c", entry_code("_system.relay_main"), *map(str, facts)]
        self._socket, theirs = socket.socketpair()
        self.ended = False
        actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
        actions += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        with theirs:
            try:
                pid = os.posix_spawn(
                    argv[0], argv, os.environ, file_actions=actions, setsigmask=TAKEN
                )
            except BaseException:
                self._socket.close()
                raise
        self._process = Process.of(pid)

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> list[tuple[int, float]]:
        """Signals, with when they came."""
        data = self._socket.recv(64 * RECORD.size)
        self.ended = not data
        return list(RECORD.iter_unpack(data)) or [(signal.SIGCONT, time.monotonic())]

    def dismiss(self) -> None:
        self._process.send(signal.SIGKILL)
        with suppress(ChildProcessError):
            os.waitpid(self._process.pid, 0)
        self._socket.close()
