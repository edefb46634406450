"""Signal handlers in a rank: when our exception is raised on the main thread, and when not."""

import _signal  # type: ignore[import-not-found]
import signal
import sys
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..._protocol.messages import Handlers, Raised, Taken, Unwinding
from ..._system.signals import NUDGE, SHOW, STOPS
from .. import communicators, failures
from .. import current as state
from ..current import Rank

_set_handler, _get_handler = _signal.signal, _signal.getsignal
_replaced: dict[int, Any] = {}


class _UsersHandler:
    """Stands before a handler of the user's, which must not save tensors after an abort."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        if rank := state.current:
            rank.send(Taken(signum, ours=False, at=time.monotonic()))
            if rank.exit_due:
                deliver(rank)
        self.handler(signum, frame)


def install(rank: Rank) -> None:
    signal.set_wakeup_fd(rank.wakeup_fd, warn_on_full_buffer=False)
    # signal.signal looks these up on each call, so this also covers `from signal import signal`.
    _signal.signal, _signal.getsignal = _set_and_report, _get_unwrapped
    _replaced[NUDGE] = _set_handler(NUDGE, _on_nudge)
    if _get_handler(SHOW) == signal.SIG_DFL:
        _replaced[SHOW] = _set_handler(SHOW, _do_nothing)  # the supervisor hears the wake-up
        signal.siginterrupt(SHOW, False)
    for signum in STOPS:
        handler = _get_unwrapped(signum)
        if handler in (signal.SIG_DFL, signal.default_int_handler):
            _replaced[signum] = _set_handler(signum, on_stop_signal)
        elif handler is on_stop_signal:  # inherited by a fork from another job's rank
            pass
        elif callable(handler):
            _set_handler(signum, _UsersHandler(handler))
    _report_handlers(rank)
    _retry_if_swallowed()


def uninstall() -> None:
    """In a forked child, whose signals are not the rank's."""
    signal.set_wakeup_fd(-1)
    for signum, handler in _replaced.items():
        if _get_handler(signum) in (on_stop_signal, _on_nudge, _do_nothing):
            _set_handler(signum, handler)
    _replaced.clear()


def _get_unwrapped(signum: int) -> Any:
    handler = _get_handler(signum)
    return handler.handler if isinstance(handler, _UsersHandler) else handler


def _set_and_report(signum: int, handler: Any) -> Any:
    """Tell the supervisor of the user's handlers now: when a stop comes, the GIL may be held."""
    previous, rank = _get_unwrapped(signum), state.current
    if rank is None or signum not in STOPS:
        _set_handler(signum, handler)
        return previous
    if handler is signal.default_int_handler and signum == signal.SIGINT:
        handler = on_stop_signal
    users = callable(handler) and handler is not on_stop_signal
    _set_handler(signum, _UsersHandler(handler) if users else handler)
    _report_handlers(rank)
    return previous


def _report_handlers(rank: Rank) -> None:
    own = (each for each in STOPS if _get_handler(each) not in (on_stop_signal, signal.SIG_DFL))
    rank.send(Handlers(frozenset(map(int, own))))


def on_stop_signal(signum: int, frame: FrameType | None) -> None:
    rank = state.current
    chained = _get_handler(signum) is not on_stop_signal
    # In a forked child, or called through someone else's handler, act as the one that we replaced
    # would have. Chains skip SIG_DFL, and call the one that raises KeyboardInterrupt.
    if rank is None or chained:
        if signum == signal.SIGINT:
            raise KeyboardInterrupt
        if not chained:
            _set_handler(signum, signal.SIG_DFL)
            signal.raise_signal(signum)
        return
    if rank.debugging and signum == signal.SIGINT:
        raise KeyboardInterrupt
    if rank.signum is None:
        rank.signum = signum
        rank.interrupt_due = not rank.cooperates and rank.raised is None
        rank.send(Taken(signum, ours=True))
    deliver(rank)


# For a job started inside this rank: the signal is to take effect once that job is gone.
on_stop_signal.acts_as_default = True  # type: ignore[attr-defined]


def _on_nudge(signum: int, frame: FrameType | None) -> None:
    if rank := state.current:
        rank.answered = True
        deliver(rank)


def _do_nothing(signum: int, frame: FrameType | None) -> None:
    pass


def nudge(rank: Rank) -> None:
    """Make the main thread call deliver() as soon as it runs Python."""
    if _get_handler(NUDGE) is _on_nudge:
        rank.answered = False
        signal.pthread_kill(rank.main_thread, NUDGE)


def deliver(rank: Rank) -> None:
    """Raise what is due. If now is a bad moment, the watchdog's next nudge tries again."""
    if rank.shielded or not (rank.interrupt_due or rank.exit_due) or _is_unwinding(rank):
        return
    signum = rank.signum or signal.SIGTERM
    # After an abort tensors hold garbage, and `except KeyboardInterrupt: save()` must not run.
    keyboard = signum == signal.SIGINT and not rank.exit_due
    rank.interrupt_due = rank.exit_due = False
    if rank.interrupted is None:
        rank.interrupted = communicators.counts()
    if rank.unwinding:
        rank.unwinding = None
        rank.send(Unwinding(None))
    rank.send(Raised(time.monotonic()))
    raise _remember(rank, KeyboardInterrupt() if keyboard else SystemExit(128 + signum))


def _remember(rank: Rank, error: BaseException) -> BaseException:
    # Only the id: the exception would keep its frames, and the files open in them, alive.
    rank.raised = id(error)
    return error


def is_ours(rank: Rank, error: BaseException | None) -> bool:
    return id(error) == rank.raised and isinstance(error, KeyboardInterrupt | SystemExit)


def _is_unwinding(rank: Rank) -> bool:
    """Whether a `finally` is running for the rank's own failure, or for the echo of a stop."""
    error = sys.exc_info()[1]
    reported = rank.unwinding and rank.unwinding[0] in map(id, failures.chain(error))
    return bool(reported) or failures.is_communication(error)


def _retry_if_swallowed() -> None:
    """Python drops an exception raised inside `__del__` or a weakref callback."""
    previous = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        rank = state.current
        if rank is None or rank.ended or not is_ours(rank, unraisable.exc_value):
            previous(unraisable)
        elif communicators.aborted and isinstance(unraisable.exc_value, SystemExit):
            rank.exit_due = True
        else:
            rank.interrupt_due = True

    sys.unraisablehook = hook
