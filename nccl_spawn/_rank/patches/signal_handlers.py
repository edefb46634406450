"""Sets our signal handlers and wake-up descriptor, and keeps track of the user's handlers."""

import _signal  # type: ignore[import-not-found]
import signal
import time
from collections.abc import Callable
from types import FrameType
from typing import Any

from ..._protocol.messages import Handlers, Taken
from ..._system.signals import NUDGE, SHOW, STOPS
from .. import current
from ..current import CurrentRank

_set_handler, _get_handler = _signal.signal, _signal.getsignal
_replaced: dict[int, Any] = {}


class _UsersHandler:
    """Stands before a handler of the user's, which must not save tensors after an abort."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        if rank := current.rank:
            rank.send(Taken(signum, ours=False, at=time.monotonic()))
            rank.pending.deliver_if_aborted()
        self.handler(signum, frame)


def install(rank: CurrentRank) -> None:
    signal.set_wakeup_fd(rank.connection.fds.channel, warn_on_full_buffer=False)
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
    previous, rank = _get_unwrapped(signum), current.rank
    if rank is None or signum not in STOPS:
        _set_handler(signum, handler)
        return previous
    if handler is signal.default_int_handler and signum == signal.SIGINT:
        handler = on_stop_signal
    users = callable(handler) and handler is not on_stop_signal
    _set_handler(signum, _UsersHandler(handler) if users else handler)
    _report_handlers(rank)
    return previous


def _report_handlers(rank: CurrentRank) -> None:
    own = (each for each in STOPS if _get_handler(each) not in (on_stop_signal, signal.SIG_DFL))
    rank.send(Handlers(frozenset(map(int, own))))


def on_stop_signal(signum: int, frame: FrameType | None) -> None:
    rank = current.rank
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
    rank.pending.on_signal(signum, rank.cooperates)
    rank.pending.deliver(frame)


# For a job started inside this rank: the signal is to take effect once that job is gone.
on_stop_signal.acts_as_default = True  # type: ignore[attr-defined]


def _on_nudge(signum: int, frame: FrameType | None) -> None:
    if rank := current.rank:
        rank.answered = True
        rank.pending.deliver(frame)


def _do_nothing(signum: int, frame: FrameType | None) -> None:
    pass


def nudge(rank: CurrentRank) -> None:
    """Make the main thread deliver what is pending as soon as it runs Python."""
    if _get_handler(NUDGE) is _on_nudge:
        rank.answered = False
        signal.pthread_kill(rank.main_thread, NUDGE)
