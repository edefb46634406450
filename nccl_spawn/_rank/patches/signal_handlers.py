"""Sets our signal handlers in place of Python's defaults, and keeps track of the user's handlers.

The script never sees ours. It is shown the default, and when it sets the default it gets ours back.
"""

import _signal  # type: ignore[import-not-found]
import os
import signal
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any

from ..._protocol.messages import Handlers
from ..._system import dead_pipes
from ..._system.process import Process
from ..._system.signals import DUMP, NUDGE, PASSED, SHOW, STOPS
from .. import current
from ..current import CurrentRank
from ..reroute import hide_from_dynamo

_set_handler, _get_handler = _signal.signal, _signal.getsignal
_native: set[int] = set()
_replaced: dict[int, Any] = {}
stops: set[int] = set(STOPS)  # and those that --signals-to-handle adds
warnings: set[int] = set()  # they stop the job too, while the script has no handler


class _UsersHandler:
    """Stands before a handler of the user's, which must not save wrong values or half an update."""

    def __init__(self, handler: Callable[[int, FrameType | None], object]) -> None:
        self.handler = handler

    def __call__(self, signum: int, frame: FrameType | None) -> None:
        if rank := current.rank:
            rank.tell_place(frame)
            dead_pipes.discard()
            rank.marks.catch_up()
            rank.pending.run_handler(partial(self.handler, signum, frame), signum, frame)
        else:
            self.handler(signum, frame)


def install(rank: CurrentRank) -> None:
    # signal.signal looks these up on each call, so this also covers `from signal import signal`.
    _signal.signal, _signal.getsignal = _set_and_report, _get_shown
    stops.update(rank.spec.extra_stops)
    _OURS.update(dict.fromkeys(stops, _on_stop_signal))
    rank.nudge = partial(_nudge, rank)
    _stand_in(NUDGE, _get_handler(NUDGE))
    caught = Process(os.getpid(), 0).caught(False) if rank.origin == "attached" else ()
    for signum in (*stops, SHOW):
        handler = _get_shown(signum)
        if handler == signal.SIG_DFL and signum in caught:  # by native code
            _native.add(signum)
        elif handler in (signal.SIG_DFL, _default(signum)):
            _stand_in(signum, handler)
        elif callable(handler) and signum in stops:
            _set_handler(signum, _UsersHandler(handler))
    _report_handlers(rank)


def take_warnings() -> None:
    """Schedulers send these before a job's end. A rank that can stop need not die of them."""
    caught = Process(os.getpid(), 0).caught(False)
    for signum in set(PASSED) - stops:
        warnings.add(signum)
        _OURS[signum] = _on_stop_signal
        if _get_handler(signum) == signal.SIG_DFL and signum not in caught:
            _stand_in(signum, _signal.SIG_DFL)


def install_for_dynamo(module: Any) -> None:
    """It would take a handler that interrupts a compiled function for part of that."""
    handlers = _on_stop_signal, _on_nudge, _UsersHandler.__call__
    hide_from_dynamo(each.__code__ for each in handlers)


def uninstall() -> None:
    """In a forked child, whose signals are not the rank's."""
    for signum, handler in _replaced.items():
        if _get_handler(signum) is _OURS[signum]:
            _set_handler(signum, handler)
    _replaced.clear()
    stops.intersection_update(STOPS)
    warnings.clear()


def _default(signum: int) -> Any:
    return signal.default_int_handler if signum == signal.SIGINT else _signal.SIG_DFL


def _stand_in(signum: int, shown: Any) -> None:
    _set_handler(signum, _OURS[signum])
    _replaced[signum] = shown
    if signum == SHOW:
        signal.siginterrupt(SHOW, False)


def _get_shown(signum: int) -> Any:
    handler = _get_handler(signum)
    if isinstance(handler, _UsersHandler):
        return handler.handler
    if signum == DUMP and handler == signal.SIG_IGN:  # see crash_dumps.py
        return _signal.SIG_DFL
    is_ours = signum in _OURS and handler is _OURS[signum]
    return _replaced.get(signum, _default(signum)) if is_ours else handler


def _set_and_report(signum: int, handler: Any) -> Any:
    """Tell the supervisor of the user's handlers now: when a stop comes, the GIL may be held."""
    previous, rank = _get_shown(signum), current.rank
    is_default = handler == _default(signum)
    _native.discard(signum)
    if rank and signum == DUMP and is_default and previous == handler:
        return previous  # Lightning, for one, saves every handler and sets it again
    if (
        rank
        and signum in (*stops, *warnings, NUDGE, SHOW)
        and is_default
        and not (rank.ended and signum in stops)
    ):
        _stand_in(signum, handler)
        if signum in stops:
            rank.pending.on_default_restored()
    elif rank and signum in stops and callable(handler):
        _set_handler(signum, _UsersHandler(handler))
    else:
        _set_handler(signum, handler)
    if rank and signum in stops:
        _report_handlers(rank)
    return previous


def _report_handlers(rank: CurrentRank) -> None:
    own = (each for each in stops if _get_handler(each) not in (_on_stop_signal, signal.SIG_DFL))
    rank.send(Handlers(frozenset(map(int, (*own, *_native)))))


def _on_stop_signal(signum: int, frame: FrameType | None) -> None:
    rank = current.rank
    if signum == signal.SIGINT and (rank is None or rank.debugging):
        raise KeyboardInterrupt
    if rank is None:  # in a child that has only just been forked
        _set_handler(signum, _signal.SIG_DFL)
        signal.raise_signal(signum)
        return
    rank.pending.on_signal(signum, rank.cooperates)
    rank.tell_place(frame)
    dead_pipes.discard()
    rank.marks.catch_up()
    rank.pending.deliver(frame)


def _on_nudge(signum: int, frame: FrameType | None) -> None:
    if rank := current.rank:
        rank.answered = True
        rank.marks.catch_up()
        rank.pending.tell_if_caught(frame)
        rank.pending.deliver(frame)


def _do_nothing(signum: int, frame: FrameType | None) -> None:
    """The supervisor hears the wake-up."""


_OURS: dict[int, Callable[[int, FrameType | None], None]] = {
    NUDGE: _on_nudge,
    SHOW: _do_nothing,
}


def _nudge(rank: CurrentRank) -> None:
    """Make the main thread deliver what is pending as soon as it runs Python."""
    if _get_handler(NUDGE) is _on_nudge:
        rank.answered = False
        signal.pthread_kill(rank.main_thread, NUDGE)
