"""Starts a warm process, asks it for ranks, and ends it."""

import atexit
import io
import os
import pickle
import signal
import subprocess
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from multiprocessing import context, reduction, resource_tracker, spawn
from typing import Any, cast

from .._protocol.channel import MOST_FDS, Channel
from .._protocol.warm_orders import ForkRank, Handover, Reap, WarmUp
from .._supervisor.rank_process import Exit, Started
from .._system.descriptors import file_holding
from .._system.errors import LaunchError, UsageError
from .._system.guardian import Guardian
from .._system.interpreter import entry_code
from .._system.pristine import time
from .._system.process import Process
from .._system.stamps import Stamps
from .._system.titles import command_line
from .function_job import CURRENT_TEST
from .pickled_calls import Deferred, in_rank

_ANSWER_WAIT = 30.0
_STATUS_WAIT = 1.0  # on the supervisor's thread, which has deadlines to keep
_EXIT_WAIT = 5.0


class _Descriptors:
    """Stands in for multiprocessing's Popen while a process is pickled, and collects them."""

    def __init__(self) -> None:
        self.fds: list[int] = []

    def duplicate_for_child(self, fd: int) -> int:
        self.fds.append(fd)
        return len(self.fds) - 1

    def DupFd(self, index: int) -> Deferred:
        return Deferred(in_rank("fork_server", "Inherited"), index)


class Warm:
    """It outlives each job, so it has a marker and a guardian of its own."""

    def __init__(
        self,
        modules: Sequence[str],
        environment: Mapping[str, str],
        timeout: float | None = None,
        prepare: Deferred | None = None,
        output: int | None = None,
    ) -> None:
        """Wait for its imports. Raise UsageError if they fail, or make a fork unsafe."""
        self.method = "warm and brief" if prepare else "warm"
        self._owner = Process.of(os.getpid())
        self._guardian = Guardian(watchdogs=False)
        self._channel, their_end = Channel.pair()
        self._child: subprocess.Popen[bytes] | None = None
        began, pickled = time.time_ns(), pickle.dumps(prepare) if prepare else None
        try:
            order = WarmUp(self._owner, command_line(), sys.path, sys.argv, (*modules,), pickled)
            with self._asking(order) as reply:
                self._start(their_end, environment, output)
                answer = self._await(reply, float("inf") if timeout is None else timeout)
                is_late = answer is None and self.is_alive and not reply.ended
            if is_late:
                raise TimeoutError(f"the job was stopped at its timeout of {timeout:g} s")
            if answer is None or answer.refusal:
                raise UsageError(answer.refusal if answer else "the process behind it has died")
        except BaseException:
            self.close(patience=0)
            raise
        self._stamps = Stamps(answer.files, began)

    def _start(self, fd: int, environment: Mapping[str, str], output: int | None) -> None:
        def before_exec() -> None:
            self._guardian.marker.apply()
            if os.getppid() != self._owner.pid:  # the guardian may have swept before we were marked
                os._exit(1)

        flags = subprocess._args_from_interpreter_flags()  # type: ignore[attr-defined]
        python = spawn.get_executable()
        try:
            self._child = subprocess.Popen(
                [python, *flags, "-c", entry_code("_rank.fork_server"), str(fd)],
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[fd],
                start_new_session=True,
                preexec_fn=before_exec,
            )
        finally:
            os.close(fd)
        self._process = Process.of(self._child.pid)

    @property
    def is_alive(self) -> bool:
        return self._process.stat() is not None

    @property
    def is_current(self) -> bool:
        return self.is_alive and not self._stamps.changed_file()

    @contextmanager
    def _asking(self, order: object) -> Iterator[Channel]:
        """With a socket for each answer, threads need no lock, and no answer can be stale."""
        reply, their_end = Channel.pair()
        try:
            try:
                self._channel.send(order, fds=[their_end])
            finally:
                os.close(their_end)
            yield reply
        finally:
            reply.close()

    def _await(self, reply: Channel, seconds: float) -> Any:
        """None if no answer comes."""
        deadline = time.monotonic() + seconds
        while not reply.ended and self.is_alive and time.monotonic() < deadline:
            reply.wait(0.1)
            for answer in reply.receive():
                return answer
        return None

    def fork(self, process: Any, sentinel: int) -> Started:
        """Start a multiprocessing.Process. `sentinel` hangs up when the job is over."""
        descriptors, buffer = _Descriptors(), io.BytesIO()
        context.set_spawning_popen(cast("Any", descriptors))
        try:
            reduction.dump(spawn.get_preparation_data(process.name), buffer)
            reduction.dump(process, buffer)
        finally:
            context.set_spawning_popen(None)
        with ExitStack() as opened:
            opened.callback(os.close, data := file_holding(buffer.getbuffer()))
            os.lseek(data, 0, os.SEEK_SET)
            streams = tuple(number for number in range(3) if _is_open(number))
            fds = [*descriptors.fds, data, sentinel, resource_tracker.getfd() or -1, *streams]
            reply = opened.enter_context(self._asking(ForkRank()))
            answer = self._await(reply, _ANSWER_WAIT)
            if answer is None or answer.refusal:
                why = answer.refusal if answer else "the warm process does not answer"
                raise LaunchError(f"could not fork a rank: {why}")
            for at in range(0, len(fds), MOST_FDS):
                reply.send(Handover(), fds=fds[at : at + MOST_FDS])
            reply.send(Handover(streams))
        rank = Process.of(answer.pid)
        return Started(rank.pid, lambda: None if rank.stat() else self._reap(rank.pid))

    def _reap(self, pid: int) -> Exit | None:
        with self._asking(Reap(pid)) as reply:
            answer = self._await(reply, _STATUS_WAIT)
        return Exit(*answer) if answer else None

    def close(self, patience: float = _EXIT_WAIT) -> None:
        if self._owner.pid != os.getpid():
            return
        with suppress(OSError):
            self._channel.hang_up()
        self._channel.close()
        try:
            if self._child:
                with suppress(subprocess.TimeoutExpired):
                    self._child.wait(patience)
                self._process.send(signal.SIGKILL)
        finally:
            self._guardian.sweep_and_dismiss()
        if self._child:
            self._child.poll()


def _is_open(fd: int) -> bool:
    with suppress(OSError):
        return os.get_inheritable(fd)  # else it was closed, and the number is now a file of ours
    return False


class _Kept:
    """run()'s warm processes: the latest, and older ones while jobs still use them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.latest: tuple[object, Warm] | None = None
        self.users: dict[Warm, int] = {}

    def close_unused(self) -> None:
        for warm, count in list(self.users.items()):
            if not count and not (self.latest and self.latest[1] is warm):
                del self.users[warm]
                warm.close()

    def close(self) -> None:
        self.latest = None
        self.close_unused()


_kept = _Kept()
atexit.register(_kept.close)
os.register_at_fork(after_in_child=_kept.__init__)  # type: ignore[misc]


@contextmanager
def kept_warm(
    modules: Sequence[str], defaults: Mapping[str, str], timeout: float | None
) -> Iterator[Warm]:
    """The last call's, unless a new process would have imported something else, or otherwise."""
    environment = {**os.environ, **defaults}
    environment.pop(CURRENT_TEST, None)
    key = tuple(modules), environment, sys.path[:], os.getcwd()
    with _kept.lock:
        if not (_kept.latest and _kept.latest[0] == key and _kept.latest[1].is_current):
            _kept.close()
            try:
                _kept.latest = key, Warm(modules, environment, timeout)
            except UsageError as error:
                raise UsageError(f"preload is refused: {error}") from None
        warm = _kept.latest[1]
        _kept.users[warm] = _kept.users.get(warm, 0) + 1
    try:
        yield warm
    finally:
        with _kept.lock:
            _kept.users[warm] -= 1
            _kept.close_unused()
