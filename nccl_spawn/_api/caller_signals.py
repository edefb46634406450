"""Borrows the caller's signal handlers while its main thread launches or joins a job."""

import os
import signal
import threading
from types import FrameType
from typing import Any

from .._policy.events import Halt, Signalled
from .._policy.stop.delivery import is_stop
from .._supervisor.job import Job
from .._supervisor.loop import Loop
from .._system import fork_mask
from .._system.signals import SHOW, STOPS

_active: list["CallerSignals"] = []


class CallerSignals:
    """On leaving, the handlers are as they were found. It does nothing off the main thread."""

    def __init__(self, job: Job, loop: Loop) -> None:
        self._job, self._loop = job, loop
        self._previous: dict[int, Any] = {}
        self._deferred: int | None = None
        self._was_for_a_debugger = False  # a Ctrl-C, as far as the loop had heard
        self.raised: BaseException | None = None  # by the caller's own handler

    @property
    def deferred(self) -> int | None:
        """The signal that takes its usual effect once the job is gone."""
        has_stopped_it = self._was_for_a_debugger and self._job.state.interrupt
        return self._deferred or (signal.SIGINT if has_stopped_it else None)

    def __enter__(self) -> "CallerSignals":
        if threading.current_thread() is threading.main_thread():
            _active.append(self)
            for signum in (*STOPS, SHOW):
                previous = signal.getsignal(signum)
                if previous not in (signal.SIG_IGN, None):  # None: installed by native code
                    self._previous[signum] = previous
                    signal.signal(signum, self._handle)
        return self

    def __exit__(self, *_: object) -> None:
        if self in _active:
            _active.remove(self)
        for signum, previous in self._previous.items():
            if signal.getsignal(signum) == self._handle:  # else the caller's handler changed it
                signal.signal(signum, previous)

    def _handle(self, signum: int, frame: FrameType | None) -> None:
        previous = self._previous[signum]
        usual = previous in (signal.SIG_DFL, signal.default_int_handler)
        if usual or signum != signal.SIGTERM:
            self._loop.post(Signalled(signum))
        if usual:
            if not is_stop(self._job.state, signum):
                self._was_for_a_debugger |= signum == signal.SIGINT
            elif self._deferred in (None, signal.SIGINT):
                self._deferred = signum
            return
        try:
            previous(signum, frame)
        except BaseException as error:
            self.raised = self.raised or error
            self._loop.post(Signalled(signum) if signum == signal.SIGTERM else Halt("caller"))

    def take_effect(self) -> None:
        """Call after leaving, when the job is gone."""
        if self.raised:
            raise self.raised
        if self.deferred:
            signal.raise_signal(self.deferred)


def _return_in_child() -> None:
    while _active:
        _active[-1].__exit__()


os.register_at_fork(after_in_child=_return_in_child)
fork_mask.install()
