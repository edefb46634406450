"""Starts and dismisses a Python that serves the supervisor, and is no part of the job."""

import os
import posix
import signal
import socket
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from .interpreter import bare_environment, helper_code
from .process import Process
from .relay_main import TAKEN
from .tree import Marker


class Assistant:
    """Its standard input is a socket to us, and its first arguments are who we are."""

    def __init__(
        self,
        flags: Sequence[str],
        facts: Sequence[int] = (),
        environment: Mapping[str, str] = os.environ,
    ) -> None:
        python = sys.executable or "/"
        argv = [python, *flags, *map(str, (*Process.of(os.getpid()), *facts))]
        self.socket, theirs = socket.socketpair()
        actions: list[tuple[Any, ...]] = [(os.POSIX_SPAWN_DUP2, theirs.fileno(), 0)]
        actions += [(os.POSIX_SPAWN_OPEN, fd, os.devnull, os.O_WRONLY, 0) for fd in (1, 2)]
        with theirs:
            try:
                pid = posix.posix_spawn(  # not os's, which gevent replaces: see guardian.py
                    python, argv, environment, file_actions=actions, setsigmask=TAKEN
                )
            except BaseException:
                self.socket.close()
                raise
        self._process = Process.of(pid)

    @staticmethod
    def relay(marker: Marker) -> "Assistant":
        return Assistant(
            ["-S", "-c", helper_code("_system.relay_main")], marker, bare_environment()
        )

    def read(self) -> bytes:
        """Nothing: it has ended."""
        with suppress(ConnectionError):
            return self.socket.recv(64)
        return b""

    def dismiss(self) -> None:
        with self.socket:
            self._process.send(signal.SIGKILL)
            with suppress(ChildProcessError):
                # Not waitpid: gevent's works only on the main thread.
                os.waitid(os.P_PID, self._process.pid, os.WEXITED)
