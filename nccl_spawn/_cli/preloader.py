"""The supervisor's side of --preload."""

import os
import signal
import time
from collections.abc import Mapping, Sequence

from .._policy.stops import is_interrupted
from .._protocol.channel import Channel
from .._protocol.messages import Forked, Spec
from .._protocol.settings import ROOM
from .._supervisor.job import Abandoned, Job
from .._supervisor.loop import Loop
from .._supervisor.rank_process import Started
from .._system.errors import LaunchError, UsageError
from .._system.guardian import Guardian
from .._system.interpreter import entry_code
from .._system.process import Process
from .._system.stamps import Stamps
from .._system.titles import command_line
from .children import Children
from .plan import Plan


class Preloader:
    """It outlives each attempt, so it has a marker and a guardian of its own."""

    def __init__(self, children: Children, job: Job, loop: Loop) -> None:
        self._children, self._job, self._loop = children, job, loop
        self._process: Process | None = None
        self._stamps = Stamps((), 0)
        children.adopt_orphans()
        self._channel, self._their_end = Channel.pair()
        self._guardian = Guardian(watchdogs=False, label=job.desk.label)
        job.keep_guardian(self._guardian)

    def start(self, plan: Plan, environment: Mapping[str, str]) -> None:
        assert plan.python is not None
        fd = self._their_end
        self._channel.send((Process.of(os.getpid()), command_line(), plan.script, plan.preload))
        argv = [plan.python, "-u", "-c", entry_code("_rank.preload"), str(fd), *plan.script.argv]
        environment, began = dict([*environment.items(), ROOM]), time.time_ns()
        try:
            started = self._children.start(argv, environment, self._guardian.marker, fds=[fd])
        finally:
            os.close(fd)
        self._process = Process.of(started.pid)
        answer = self._answer()
        if answer.refusal:
            raise UsageError(f"--preload is refused: {answer.refusal}")
        self._stamps = Stamps(answer.files, began)

    def changed_file(self) -> str | None:
        return self._stamps.changed_file()

    def fork(self, spec: Spec, fds: Sequence[int]) -> Started:
        def fork() -> int:
            self._channel.send(spec, fds=fds)
            answer = self._answer()
            if answer.refusal:
                raise LaunchError(f"could not fork rank {spec.rank}: {answer.refusal}")
            return answer.pid

        return self._children.adopt(fork)

    def close(self) -> None:
        if self._process:
            self._process.send(signal.SIGKILL)
        self._channel.close()
        self._loop.unwatch(self._guardian.fileno())
        self._guardian.sweep_and_dismiss()
        self._children.reap()

    def _answer(self) -> Forked:
        assert self._process is not None
        while True:
            alive = self._process.stat()
            self._channel.wait(0.02)
            for message in self._channel.receive():
                assert isinstance(message, Forked)
                return message
            if self._channel.ended or not alive:
                return Forked(refusal="the process behind it has died")
            self._job.turn(0)
            # Not at a rank's failure: the next attempt would take this answer for its own.
            if is_interrupted(self._job.state) or self._job.error:
                raise Abandoned
