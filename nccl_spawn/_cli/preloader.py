"""The supervisor's side of --preload."""

import os
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack

from .._protocol.channel import Channel
from .._protocol.messages import Forked, Spec
from .._supervisor.rank_process import Started
from .._system.errors import LaunchError, UsageError
from .._system.guardian import Guardian
from .._system.process import Process, entry_code
from .._system.sweep import sweep
from .._system.titles import command_line
from .children import Children
from .plan import Plan


class Preloader:
    """It outlives each attempt, so it has a marker and a guardian of its own."""

    def __init__(
        self,
        plan: Plan,
        environment: Mapping[str, str],
        children: Children,
        check_interrupt: Callable[[], None],
        resources: ExitStack,
    ) -> None:
        assert plan.python is not None
        self._children, self._check_interrupt = children, check_interrupt
        children.adopt_orphans()
        self._guardian = Guardian(watchdogs=False)
        resources.callback(self._guardian.dismiss)
        self._channel, fd = Channel.pair()
        self._channel.send((Process.of(os.getpid()), command_line(), plan.script, plan.preload))
        argv = [plan.python, "-u", "-c", entry_code("_rank.preload"), str(fd), *plan.script.argv]
        try:
            started = children.start(argv, environment, self._guardian.marker, fds=[fd])
        finally:
            os.close(fd)
        self._process = Process.of(started.pid)
        resources.callback(self._close)
        if refusal := self._answer().refusal:
            raise UsageError(f"--preload is refused: {refusal}")

    def fork(self, spec: Spec, fds: Sequence[int]) -> Started:
        self._channel.send(spec, fds=fds)
        answer = self._answer()
        if answer.refusal:
            raise LaunchError(f"could not fork rank {spec.rank}: {answer.refusal}")
        return self._children.expect(answer.pid)

    def _answer(self) -> Forked:
        while not self._channel.ended and self._process.stat():
            self._channel.wait(0.05)
            self._check_interrupt()
            for message in self._channel.receive():
                assert isinstance(message, Forked)
                return message
        last = next(self._channel.receive(), Forked(refusal="the process behind it has died"))
        assert isinstance(last, Forked)
        return last

    def _close(self) -> None:
        self._process.send(signal.SIGKILL)
        self._channel.close()
        sweep(self._guardian.tree)
        self._children.reap()
