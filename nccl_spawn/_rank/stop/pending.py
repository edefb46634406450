"""The exception that is due on a rank's main thread: whether, which and when.

It is raised once. Until the last tenth of the grace it waits for a save or an update, for the
handling of a communication error, and for a guard of Dynamo's, which would drop it.
"""

import signal
import sys
from collections.abc import Callable
from functools import partial
from types import FrameType

from ..._protocol.frames import module_of, outwards
from ..._protocol.messages import Caught, Failure, Outlived, Position, Raised, Taken, Unwinding
from ..._system.pristine import time
from .. import failures
from ..groups import communicators
from ..saves import in_progress, positions
from ..saves.wrong_values import SpoiledRead
from . import handling, postponing

# An exception between one of these and its caller leaves a lock held, as a DataLoader's queue's.
_LOCK_MODULES = {"threading", "multiprocessing.synchronize"}
_LOCK_STEPS = {"__enter__", "__exit__", "_release_save", "_acquire_restore"}
_GUARDS = {("torch._dynamo.guards", "fn"), ("None", "guard")}  # Dynamo's, which drops their errors
_OURS = "stop"
_MOST_DELAYS = 5  # it may be waiting for that lock for good


def _marks(error: BaseException | None) -> set[object]:
    """On the exception itself. A reference would keep its open files alive, and an id is reused."""
    return set(vars(error).get("_nccl_spawn", ())) if error is not None else set()


def _marked(error: BaseException, mark: object) -> BaseException:
    vars(error)["_nccl_spawn"] = {*_marks(error), mark}
    return error


def _has_mark(error: BaseException | None, mark: object) -> bool:
    return any(mark in _marks(each) for each in failures.chain(error))


class PendingException:
    def __init__(
        self,
        send: Callable[[object], bool],
        before_exit: Callable[[], None],
        watch_return: postponing.WatchReturn,
    ) -> None:
        """`before_exit` is called just before we raise SystemExit."""
        self._send, self._before_exit = send, before_exit
        # The main thread is in our code. Others assign this, since a call could be interrupted.
        self.shielded = True
        self.signum: int | None = None  # the stop signal that our handler took
        self.handled_by_user: int | None = None  # the last that a handler of the user's took
        self.position: Position | None = None
        self.joins_threads = False  # the main thread does, at exit
        self.wants_abort = False  # the script or torch does, with no stop, so it may recover
        self.is_late = False  # nothing may delay the exception any longer
        # For a rank whose code we have not called: whether that has ended, and what we raise in it.
        self.is_over: Callable[[], bool] = bool
        self.on_raise: Callable[[BaseException], None] = lambda error: None
        self._interrupt = False
        self._exit = False  # NCCL was aborted, and the main thread has not been told
        self._wrong_read = False  # it was blocked in a read of the GPU then
        self._held: BaseException | None = None  # a handler of the user's raised it in our code
        self._postponed = postponing.Postponed(watch_return, self.deliver)
        self._has_raised = self._has_failed = False
        self._caught: Caught | None = None  # as last told
        self._handlers_left = 0  # of the user's: those that are running, or have raised
        self._acts_again = self._has_gone_on = self._threads_are_idle = False
        self._last_repeat = 0, 0.0  # the last signal after the first, and when it came
        self._delays = 0
        self._recoveries = 0  # marks an exception that has been in flight in destroy since the last
        self._unwinding: Failure | None = None  # marks it by its time

    @property
    def is_due(self) -> bool:
        is_users = bool(self._postponed.steps) or self._held is not None
        return self._interrupt or self._exit or self._wrong_read or is_users

    @property
    def has_stopped(self) -> bool:
        return self.signum is not None or self._has_raised

    @property
    def has_had_signal(self) -> bool:
        return self.has_stopped or self.handled_by_user is not None

    @property
    def has_interrupted(self) -> bool:
        """Whether a signal, and not the script, has chosen where its work was left."""
        return (self._has_raised and not self._has_trained_on()) or self._handlers_left > 0

    def _has_trained_on(self) -> bool:
        position = None if sys.exc_info()[1] else self.position
        return position is not None and positions.has_updated_since(position)

    def tell_position(self) -> Position:
        was_shielded, self.shielded = self.shielded, True  # a nudge may land in here
        self.position = positions.read(is_final=True)
        self._send(self.position)
        self.shielded = was_shielded
        return self.position

    def is_ours(self, error: BaseException | None) -> bool:
        return _OURS in _marks(error)

    def is_being_handled(self) -> bool:
        return _has_mark(sys.exc_info()[1], _OURS)

    def on_signal(self, signum: int, cooperates: bool) -> None:
        if self.signum is not None:
            self._last_repeat = signum, time.monotonic()
        if self.signum is None or self._has_gone_on:
            self.signum = signum
            self._has_raised &= not self._has_gone_on
            self._interrupt = not cooperates and not self._has_failed and not self._has_raised
            self._send(Taken(signum, ours=True))
        elif self._acts_again and not cooperates:
            self._interrupt = self.is_late = True
        self._acts_again = self._has_gone_on = False

    def tell_if_caught(self, top: FrameType | None) -> None:
        if self.signum != signal.SIGINT or self.is_due or not self._has_raised:
            return
        # An exception does not show in the destructors that it runs on its way out.
        is_in_a_destructor = any(frame.f_code.co_name == "__del__" for frame in outwards(top))
        if sys.exc_info()[1] or is_in_a_destructor or self.shielded or self.is_over():
            return
        if (caught := Caught(self._has_trained_on())) != self._caught:
            self._caught = caught
            self._send(caught)

    def on_outlived(self, news: Outlived) -> int | None:
        """Return the next signal, if that has come too soon for this."""
        if self.signum != signal.SIGINT:
            return None
        if news.ends_the_stop and self._caught:
            self.signum, self.position, self._has_raised = None, None, False
        else:
            self._has_gone_on = True
        signum, at = self._last_repeat
        return signum if at > news.copies_until else None

    def run_handler(
        self, handler: Callable[[], object], signum: int, frame: FrameType | None
    ) -> None:
        """Run one of the user's. A later signal may find it in its save.

        It would save half an update, so it waits for one, as it does for any native call. A save
        or a closure may take most of the grace, so there it runs, and only its exception waits.
        """
        self.handled_by_user, handler = signum, partial(self._count_while_in, handler)
        self._send(Taken(signum, ours=False, at=time.monotonic()))
        if self._exit:
            self.deliver(frame)
        if self.shielded:  # it would take the place of the rank's error, and skip our teardown
            try:
                handler()
            except BaseException as error:
                self._held = error
            return
        is_first = not (self.is_late or self._postponed.steps)
        if (call := in_progress.on_main_thread(frame) if is_first else None) is None:
            handler()
            return
        if call.optimizer is None or call.has_closure:
            try:
                handler()
                return
            except BaseException as error:
                handler = partial(_raise, error)
        self._postponed.steps.append(handler)
        self._postponed.until_end_of(call)

    def _count_while_in(self, handler: Callable[[], object]) -> None:
        self.tell_position()
        self._handlers_left += 1
        handler()
        self._handlers_left -= 1

    def on_default_restored(self) -> None:
        """Our handler acts once. But a script that then sets the default means to die by it."""
        self._acts_again = self.signum is not None

    def on_idle_threads(self) -> None:
        self._threads_are_idle = True

    def on_abort(self) -> None:
        self._exit = self._exit or not self.wants_abort

    def on_wrong_read(self) -> None:
        self._wrong_read = True

    def on_swallowed(self, error: BaseException | None) -> None:
        """Python has dropped what we raised."""
        if communicators.spoiled and isinstance(error, SystemExit):
            self._exit = True
        else:
            self._interrupt = True

    def before_destroy(self, failure: BaseException) -> None:
        """Closing the group makes the peers fail, and they may well report before we do."""
        if not self._unwinding or self._unwinding.at not in _marks(failure):
            self._unwinding = failures.describe(failure)
            _marked(failure, self._unwinding.at)
            self._send(Unwinding(self._unwinding))

    def after_destroy(self, error: BaseException, stopping: bool) -> None:
        """Let the rest of that `except` or `finally` run. What is due stays due."""
        _marked(error, self._recoveries)
        if not stopping:
            self.forget_abort()

    def forget_abort(self) -> None:
        """The script was ending those groups anyway, and may recover."""
        self._exit = False

    def on_recovery(self) -> None:
        """The exception that was in flight in destroy has been handled."""
        self._recoveries += 1
        if self._unwinding:
            self._unwinding = None
            self._send(Unwinding(None))

    def first_seen(self, error: BaseException | None) -> float | None:
        """When this error, or one that led to it, was in flight in destroy."""
        seen = self._unwinding
        return seen.at if seen and _has_mark(error, seen.at) else None

    def on_end(self, failed: bool) -> None:
        """After a failure its exit handlers are its clean-up, which a stop does not cut short."""
        self._has_failed, self._held = failed, None
        self._interrupt = self._exit = self._wrong_read = False

    def deliver(self, frame: FrameType | None = None) -> None:
        """Raise what is due. If now is a bad moment, the watchdog's next nudge tries again."""
        if self.joins_threads and self._threads_are_idle and not self.shielded:
            self.joins_threads = False
            raise SystemExit
        if self.joins_threads:  # an abort is no reason to leave a thread's save behind
            self._exit = False
        was_reading, self._wrong_read = self._wrong_read, False
        if self.shielded or self.is_over():
            return
        held, self._held = self._held, None
        if held is not None:
            raise held
        if self.is_due and not was_reading and self._waits_for_call(frame):
            return
        self._postponed.run_steps()
        if not self.is_due or self._waits_for_clean_up():
            if was_reading:
                raise SpoiledRead
            return
        if not (self.is_late or was_reading) and _is_in_a_guard(frame):
            return
        if not self._exit and _is_at_lock(frame) and self._delays < _MOST_DELAYS:
            self._delays += 1
            return
        signum = self.signum or signal.SIGTERM
        # After an abort tensors hold garbage, and `except KeyboardInterrupt: save()` must not run.
        keyboard = signum == signal.SIGINT and not self._exit
        self._interrupt = self._exit = False
        if not self._is_cleaning_up():
            self.on_recovery()
        self.tell_position()
        self._send(Raised(time.monotonic()))
        self._has_raised, self._caught = True, None
        postponing.abandon_save()
        if not keyboard:
            self._before_exit()
        raise self._ours(KeyboardInterrupt() if keyboard else SystemExit(128 + signum))

    def _ours(self, error: BaseException) -> BaseException:
        self.on_raise(error)
        return _marked(error, _OURS)

    def _waits_for_call(self, top: FrameType | None) -> bool:
        """After an abort an update would go on with wrong values. A save lets none through."""
        call = None if self.is_late else in_progress.on_main_thread(top)
        if call is None or (self._exit and call.optimizer is not None):
            return False
        self._postponed.until_end_of(call)
        return True

    def _waits_for_clean_up(self) -> bool:
        if self.is_late or not self._is_cleaning_up():
            return False
        error, seen = sys.exc_info()[1], self._unwinding
        if seen and not seen.communication and self.first_seen(error) is not None:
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
        has_destroyed = _has_mark(error, self._recoveries) or self.first_seen(error) is not None
        return has_destroyed or failures.is_communication(error)


def _raise(error: BaseException) -> None:
    postponing.abandon_save()
    raise error


def _is_in_a_guard(top: FrameType | None) -> bool:
    return any((module_of(frame), frame.f_code.co_name) in _GUARDS for frame in outwards(top))


def _is_at_lock(top: FrameType | None) -> bool:
    """At any depth, since this signal may have landed in the handler of another."""
    steps = (frame for frame in outwards(top) if frame.f_code.co_name in _LOCK_STEPS)
    return any(module_of(frame) in _LOCK_MODULES for frame in steps)
