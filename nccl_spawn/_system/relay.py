"""Starts and dismisses the process in relay_main.py."""

import os
import posix
import signal
import socket
import sys
from contextlib import suppress
from typing import Any

from .interpreter import bare_environment, helper_code
from .process import Process
from .relay_main import TAKEN
from .tree import Marker


class Relay:
    def __init__(self, marker: Marker) -> None:
        facts = (*Process.of(os.getpid()), *marker)
        python = sys.executable or "/"
        argv = [python, "-S", "-c", helper_code("_system.relay_main"), *map(str, facts)]
        self._socket, theirs = socket.socketpair()
        actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
        actions += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        with theirs:
            try:
                pid = posix.posix_spawn(  # not os's, which gevent replaces: see guardian.py
                    python, argv, bare_environment(), file_actions=actions, setsigmask=TAKEN
                )
            except BaseException:
                self._socket.close()
                raise
        self._process = Process.of(pid)

    def fileno(self) -> int:
        return self._socket.fileno()

    def read(self) -> bytes:
        """The numbers of the signals that it has had. None of them: it has ended."""
        with suppress(ConnectionError):
            return self._socket.recv(64)
        return b""

    def dismiss(self) -> None:
        with self._socket:
            self._process.send(signal.SIGKILL)
            with suppress(ChildProcessError):
                # Not waitpid: gevent's works only on the main thread.
                os.waitid(os.P_PID, self._process.pid, os.WEXITED)
