"""The exception that is due on a rank's main thread: whether, which and when."""

import signal
import sys
from collections.abc import Callable
from types import FrameType

from .._protocol.frames import module_of, outwards
from .._protocol.groups import Counts
from .._protocol.messages import Failure, Raised, Taken, Unwinding
from .._system.pristine import time
from . import communicators, failures, handling, wrapping
from .patches import loop_watch

# An exception between one of these and its caller leaves a lock held, as a DataLoader's queue's.
_LOCK_MODULES = {"threading", "multiprocessing.synchronize"}
_LOCK_STEPS = {"__enter__", "__exit__", "_release_save", "_acquire_restore"}
_MOST_DELAYS = 5  # it may be waiting for that lock for good


class PendingException:
    """Exceptions are kept by id: a reference would keep their frames, and open files, alive."""

    def __init__(
        self, send: Callable[[object], bool], on_resumed: Callable[[FrameType], None]
    ) -> None:
        """`on_resumed` is called if the script swallows our SystemExit and works on."""
        self._send, self._on_resumed = send, on_resumed
        # The main thread is in our code. Others assign this, since a call could be interrupted.
        self.shielded = True
        self.signum: int | None = None  # the stop signal that our handler took
        self.handled_by_user: int | None = None  # the last that a handler of the user's took
        self.joins_threads = False  # the main thread does, at exit
        self.is_saving: Callable[[], bool] = bool  # the main thread is, and must end that first
        self.counts_when_raised: Counts | None = None
        self._interrupt = False
        self._exit = False  # NCCL was aborted, and the main thread has not been told
        self._raised: int | None = None
        self._has_ended = self._has_failed = self._insists = False
        self._acts_again = self._threads_are_idle = self._was_dropped = False
        self._delays = 0
        self._held_for: int | None = None
        self._unwinding: tuple[int, Failure] | None = None

    @property
    def is_due(self) -> bool:
        return self._interrupt or self._exit

    @property
    def has_stopped(self) -> bool:
        return self.signum is not None or self._raised is not None

    @property
    def has_had_signal(self) -> bool:
        return self.has_stopped or self.handled_by_user is not None

    def is_ours(self, error: BaseException | None) -> bool:
        return id(error) == self._raised and isinstance(error, KeyboardInterrupt | SystemExit)

    def on_signal(self, signum: int, cooperates: bool) -> None:
        if self.signum is None:
            self.signum = signum
            self._interrupt = not cooperates and not self._has_failed and self._raised is None
            self._send(Taken(signum, ours=True))
            if cooperates:
                wrapping.name_children("cooperates")
        elif self._acts_again and not cooperates:
            self._interrupt = self._insists = True
        self._acts_again = False

    def on_handled(self, signum: int) -> None:
        """A handler of the user's is about to run. A later signal may find it in its save."""
        is_first = self.handled_by_user is None and not self.has_stopped
        self.handled_by_user = signum
        self._send(Taken(signum, ours=False, at=time.monotonic()))
        if is_first:
            wrapping.name_children("handles")
        if self._exit:
            self.deliver()

    def on_default_restored(self) -> None:
        """Our handler acts once. But a script that then sets the default means to die by it."""
        self._acts_again = self.signum is not None

    def on_idle_threads(self) -> None:
        self._threads_are_idle = True

    def on_abort(self) -> None:
        self._exit = True

    def insist(self) -> None:
        self._insists = True

    def on_swallowed(self, error: BaseException | None) -> None:
        """Python has dropped what we raised."""
        loop_watch.uninstall()
        self._was_dropped = True
        if communicators.spoiled and isinstance(error, SystemExit):
            self._exit = True
        else:
            self._interrupt = True

    def before_destroy(self, failure: BaseException) -> None:
        """Closing the group makes the peers fail, and they may well report before we do."""
        if not self._unwinding or self._unwinding[0] != id(failure):
            self._unwinding = id(failure), failures.describe(failure)
            self._send(Unwinding(self._unwinding[1]))

    def after_destroy(self, error: BaseException, stopping: bool) -> None:
        """Let the rest of that `except` or `finally` run. What is due stays due."""
        self._held_for = id(error)
        if not stopping:
            self.forget_abort()

    def forget_abort(self) -> None:
        """The script was ending those groups anyway, and may recover."""
        self._exit = False

    def on_recovery(self) -> None:
        """The exception that was in flight in destroy has been handled."""
        self._held_for = None
        if self._unwinding:
            self._unwinding = None
            self._send(Unwinding(None))

    def first_seen(self, error: BaseException | None) -> float | None:
        """When this error, or one that led to it, was in flight in destroy."""
        seen = self._unwinding
        return seen[1].at if seen and seen[0] in map(id, failures.chain(error)) else None

    def on_end(self, failed: bool) -> None:
        """After a failure its exit handlers are its clean-up, which a stop does not cut short."""
        self._has_ended, self._has_failed = True, failed
        self._interrupt = self._exit = False

    def deliver(self, frame: FrameType | None = None) -> None:
        """Raise what is due. If now is a bad moment, the watchdog's next nudge tries again."""
        if self.joins_threads and self._threads_are_idle and not self.shielded:
            self.joins_threads = False
            raise SystemExit
        if self.joins_threads:  # an abort is no reason to leave a thread's save behind
            self._exit = False
        if self.shielded or not self.is_due or self._waits_for_clean_up():
            return
        if not self._exit and not self._insists and self.is_saving():
            return
        if not self._exit and _is_at_lock(frame) and self._delays < _MOST_DELAYS:
            self._delays += 1
            return
        signum = self.signum or signal.SIGTERM
        # After an abort tensors hold garbage, and `except KeyboardInterrupt: save()` must not run.
        keyboard = signum == signal.SIGINT and not self._exit
        is_first = (self._raised is None or self._was_dropped) and not self._exit
        self._interrupt = self._exit = self._was_dropped = False
        if self.counts_when_raised is None:
            self.counts_when_raised = communicators.counts()
        if not self._is_cleaning_up():
            self.on_recovery()
        self._send(Raised(time.monotonic()))
        if is_first:
            wrapping.let_children_stop()
        if not keyboard and not self._has_ended:
            loop_watch.install(self._is_handling_ours, self._on_resumed)
        raise self._remember(KeyboardInterrupt() if keyboard else SystemExit(128 + signum))

    def _remember(self, error: BaseException) -> BaseException:
        self._raised = id(error)
        return error

    def _is_handling_ours(self) -> bool:
        return any(map(self.is_ours, failures.chain(sys.exc_info()[1])))

    def _waits_for_clean_up(self) -> bool:
        if self._insists or not self._is_cleaning_up():
            return False
        error, seen = sys.exc_info()[1], self._unwinding
        if seen and not seen[1].communication and self.first_seen(error) is not None:
            return True  # our exception would take the place of the job's cause
        if self._exit:  # an `except` may save what it reads. With no stop, it may recover
            self.shielded = True  # reading the source may take until the next nudge
            try:
                return not (self.has_had_signal and handling.is_in_except_clause(error))
            finally:
                self.shielded = False
        # Under torch's launchers too, Ctrl-C replaces the error of a peer that it has ended.
        return not (self.signum == signal.SIGINT and handling.is_inside_torch(error))

    def _is_cleaning_up(self) -> bool:
        """Whether a handler is running that has destroyed a group, or for the echo of a stop."""
        error = sys.exc_info()[1]
        marked = {self._held_for, self._unwinding and self._unwinding[0]}
        in_flight = map(id, failures.chain(error))
        return not marked.isdisjoint(in_flight) or failures.is_communication(error)


def _is_at_lock(top: FrameType | None) -> bool:
    """At any depth, since this signal may have landed in the handler of another."""
    steps = (frame for frame in outwards(top) if frame.f_code.co_name in _LOCK_STEPS)
    return any(module_of(frame) in _LOCK_MODULES for frame in steps)
