"""A fork server whose ranks are multiprocessing's processes."""

import io
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from multiprocessing import context, reduction, resource_tracker, spawn
from typing import Any, cast

from .._preload.fork_server import ForkServer, Interpreter
from .._protocol.pickled_calls import Deferred, by_name
from .._supervisor.rank_process import Exit, Started
from .._system.descriptors import file_holding
from .._system.process import Process

_ANSWER_WAIT = 30.0


class _Descriptors:
    """Stands in for multiprocessing's Popen while a process is pickled, and collects them."""

    def __init__(self) -> None:
        self.fds: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return len(self.fds) - 1

    def DupFd(self, index: int) -> Deferred:
        return Deferred(by_name("_preload.server.functions.Inherited"), index)


class Warm:
    def __init__(
        self, modules: Sequence[str], environment: Mapping[str, str], collects: bool = False
    ) -> None:
        """Begin the imports. One that `collects` tests is silent, and its ranks are brief."""
        self._is_brief = collects
        self.method = "warm and brief" if collects else "warm"
        self.server = ForkServer()
        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        output = subprocess.DEVNULL if collects else None
        argv = [os.fsdecode(spawn.get_executable()), *flags]
        try:
            python = Interpreter(argv, environment, [subprocess.DEVNULL, output, output])
            self.server.start(python, runs_exit_handlers=collects)
            self.share_path()
            self.server.preload(modules)
        except BaseException:
            self.server.close(patience=0)
            raise

    def share_path(self) -> None:
        self.server.call("_preload.server.functions.prepare", sys.path, sys.argv)

    def settle(self, timeout: float | None = None) -> "Warm":
        """Wait for the imports. If that raises, the server is gone."""
        try:
            self.server.settle(float("inf") if timeout is None else timeout)
        except BaseException:
            self.server.close(patience=0)
            raise
        return self

    def fork(self, process: Any, sentinel: int) -> Started:
        """Start a multiprocessing.Process. `sentinel` hangs up when the job is over."""
        descriptors, buffer = _Descriptors(), io.BytesIO()
        context.set_spawning_popen(cast("Any", descriptors))
        try:
            reduction.dump(spawn.get_preparation_data(process.name), buffer)
            reduction.dump(process, buffer)
        finally:
            context.set_spawning_popen(None)
        entry = Deferred(partial, by_name("_preload.server.functions.enter"), self._is_brief)
        streams = {number: number for number in range(3) if _is_open(number)}
        data = file_holding(buffer.getbuffer())
        try:
            os.lseek(data, 0, os.SEEK_SET)
            fds = [*descriptors.fds, data, sentinel, resource_tracker.getfd() or -1]
            rank = Process.of(self.server.fork(entry, fds, streams, seconds=_ANSWER_WAIT))
        finally:
            os.close(data)
        return Started(rank.pid, lambda: None if rank.stat() else self._exit_of(rank.pid))

    def _exit_of(self, pid: int) -> Exit | None:
        known = self.server.reap(pid)
        return Exit(*known) if known else None


def _is_open(fd: int) -> bool:
    with suppress(OSError):
        return os.get_inheritable(fd)  # else it was closed, and the number is now a file of ours
    return False
