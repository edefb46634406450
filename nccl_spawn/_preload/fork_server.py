"""Starts a fork server, has it import modules, asks it for ranks, and ends it."""

import os
import pickle
import signal
import subprocess
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any, NamedTuple

from .._protocol.channel import MOST_FDS, Channel
from .._protocol.pickled_calls import Deferred, by_name
from .._system.errors import LaunchError, UsageError
from .._system.guardian import Guardian, Label
from .._system.interpreter import entry_code
from .._system.marked_child import start_marked
from .._system.pristine import time
from .._system.process import Process
from .._system.titles import command_line
from .orders import Answer, Begin, ForkRank, Handover, Load, Reap, Settle
from .stamps import Stamps
from .traits import Traits

_DIED = Answer("the process behind it has died")
_STATUS_WAIT = 1.0  # on the supervisor's thread, which has deadlines to keep
_EXIT_WAIT = 5.0


class Interpreter(NamedTuple):
    """How to start the server."""

    argv: list[str]  # Python and its flags
    environment: Mapping[str, str]
    streams: Sequence[int | None]
    arguments: Sequence[str] = ()  # only to be seen in `ps`
    before_exec: Callable[[], None] = lambda: None


class ForkServer:
    """It outlives each job, so it has a marker and a guardian of its own."""

    def __init__(self, label: Label | None = None, meanwhile: Callable[[], None] = lambda: None):
        """`meanwhile` is called again and again while an answer is awaited, and may raise."""
        self._meanwhile = meanwhile
        self._owner = Process.of(os.getpid())
        self._child: subprocess.Popen[bytes] | None = None
        self._began, self._traits = time.time_ns(), Traits.present()
        self._stamps = Stamps((), 0)
        self.guardian = Guardian(watchdogs=False, label=label)

    def start(self, python: Interpreter, runs_exit_handlers: bool = False) -> None:
        """close() must follow, even if this raises."""
        self._channel, fd = Channel.pair()
        argv = [*python.argv, "-c", entry_code("_preload.server.main"), str(fd), *python.arguments]
        marker = self.guardian.marker
        try:
            self._tell(Begin(self._owner, command_line(), runs_exit_handlers))
            self._child = start_marked(
                argv, python.environment, marker, python.streams, [fd], python.before_exec
            )
        except BaseException:
            self._channel.close()
            raise
        finally:
            os.close(fd)
        self._process = Process.of(self._child.pid)

    def call(self, function: str, *arguments: object) -> None:
        """Have it call a function of ours, without waiting for that."""
        self._tell(Load(_pickled(Deferred(by_name(function), *arguments))))

    def preload(self, modules: Sequence[str]) -> None:
        self.call("_preload.server.imports.import_all", modules)

    def settle(self, seconds: float = float("inf")) -> None:
        """Wait for those calls. Raise UsageError if they have failed, or made a fork unsafe."""
        with self._asking(Settle()) as reply:
            answer = self._await(reply, seconds)
        if answer is None:
            raise TimeoutError(f"the job was stopped at its timeout of {seconds:g} s")
        if answer.refusal:
            raise UsageError(answer.refusal)
        self._stamps = Stamps(answer.files, self._began)

    @property
    def is_alive(self) -> bool:
        return self._process.stat() is not None

    def changed_file(self) -> str | None:
        return self._stamps.changed_file()

    def fork(
        self,
        entry: Deferred,
        fds: Sequence[int],
        streams: Mapping[int, int],
        as_orphan: bool = False,
        seconds: float = float("inf"),
    ) -> int:
        """Return the pid of a rank that calls `entry` with its copies of `fds`."""
        traits, fds = Traits.present().since(self._traits), [*fds, *streams.values()]
        with self._asking(ForkRank(_pickled(entry), traits, as_orphan)) as reply:
            answer = self._await(reply, seconds) or Answer("the fork server does not answer")
            if answer.refusal:
                raise LaunchError(f"could not fork a rank: {answer.refusal}")
            for at in range(0, len(fds), MOST_FDS):
                reply.send(Handover(), fds=fds[at : at + MOST_FDS])
            reply.send(Handover(tuple(streams)))
        return answer.pid

    def reap(self, pid: int) -> tuple[int, int] | None:
        """The exit code and peak memory of a rank that has ended, and was no orphan."""
        with self._asking(Reap(pid)) as reply:
            answer = self._await(reply, _STATUS_WAIT)
        return None if answer is _DIED else answer

    def close(self, patience: float = _EXIT_WAIT) -> None:
        if self._owner.pid != os.getpid():
            return
        try:
            if self._child:
                with suppress(OSError):
                    self._channel.hang_up()
                self._channel.close()
                with suppress(subprocess.TimeoutExpired):
                    self._child.wait(patience)
                self._process.send(signal.SIGKILL)
        finally:
            self.guardian.sweep_and_dismiss()
        if self._child:
            self._child.poll()

    def _tell(self, order: object) -> None:
        with self._asking(order):
            pass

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
        """None if the time runs out."""
        deadline = time.monotonic() + seconds
        while time.monotonic() < deadline:
            reply.wait(0.02)
            for answer in reply.receive():
                return answer
            self._meanwhile()
            if reply.ended or not self.is_alive:
                return next(reply.receive(), _DIED)
        return None


def _pickled(call: Deferred) -> bytes:
    """So that the server chooses the moment of the call."""
    return pickle.dumps(call, protocol=4)
