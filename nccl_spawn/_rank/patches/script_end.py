"""Learns how the code of a rank has ended, where we have not called that code ourselves."""

import os
import sys
import threading
import traceback
from collections.abc import Callable
from functools import wraps
from types import FrameType
from typing import Any, NoReturn

from ..._protocol.frames import is_ours, module_of, outwards
from ..._system.pristine import thread
from .. import failures
from ..waits import calls


class ScriptEnd:
    def __init__(self) -> None:
        """Call on the main thread."""
        self._pid, self._thread = os.getpid(), thread.get_ident()
        self._outermost = _outermost()
        self._noted: BaseException | None = None
        self._stack: list[tuple[FrameType, int]] = []  # where that was raised, with each place

    def install(
        self, on_end: Callable[[BaseException | None], None], on_exit_now: Callable[[int], None]
    ) -> None:
        """`on_end` comes before threads are joined. Its None: no error that we know of."""
        join, exit, exit_now = vars(threading)["_shutdown"], sys.exit, os._exit
        print_exc, excepthook = traceback.print_exc, sys.excepthook

        def shutdown() -> None:
            vars(threading)["_shutdown"] = join
            if self._is_here():
                on_end(self._take_error())
            vars(threading)["_shutdown"]()

        @wraps(exit)
        def note_and_exit(status: Any = None, /) -> NoReturn:
            try:
                exit(status)
            except SystemExit as error:
                self.note(error)
                raise

        @wraps(print_exc)
        def note_and_print(*args: Any, **kwargs: Any) -> None:
            if _is_bootstrap(sys._getframe(1)):  # multiprocessing calls no excepthook
                self.note(sys.exc_info()[1])
            print_exc(*args, **kwargs)

        @wraps(exit_now)
        def tell_and_exit(status: int) -> NoReturn:
            if os.getpid() == self._pid and isinstance(status, int):
                on_exit_now(status & 0xFF)
            exit_now(status)

        tell_and_exit.__module__ = "os"  # where pickle will find it

        def print_without_us(kind: type[BaseException], error: BaseException, first: Any) -> None:
            for each in failures.chain(error):
                _drop_our_frames(each)
            excepthook(kind, error, first)

        if excepthook is sys.__excepthook__:  # libraries add their hooks only over the default
            sys.__excepthook__ = print_without_us
        sys.excepthook = print_without_us
        vars(threading)["_shutdown"], vars(os)["_exit"] = shutdown, tell_and_exit
        vars(sys)["exit"], vars(traceback)["print_exc"] = note_and_exit, note_and_print

    def note(self, error: BaseException | None) -> None:
        """One that may end the code. Python shows no hook a SystemExit."""
        if self._is_here():
            callers = (
                each for each in outwards(sys._getframe()) if not is_ours(each.f_code.co_filename)
            )
            self._noted, self._stack = error, [(each, each.f_lasti) for each in callers]

    def has_ended(self) -> bool:
        """Only a frame that is over can be cleared, also if a greenlet has left it for now."""
        try:
            return self._outermost is not None and self._outermost.clear() is None  # type: ignore[func-returns-value]
        except RuntimeError:
            return False

    def _is_here(self) -> bool:
        return (os.getpid(), thread.get_ident()) == (self._pid, self._thread)

    def _take_error(self) -> BaseException | None:
        noted, stack, self._noted, self._stack = self._noted, self._stack, None, []
        printed = vars(sys).get("last_value")
        for error in filter(None, (printed, noted)):
            step = error.__traceback__
            while step and step.tb_frame is not self._outermost:
                step = step.tb_next
            if step and (error is printed or _has_let_through(step.tb_frame, step.tb_lasti)):
                return error
        # Up to Python 3.11, a SystemExit's traceback ends at the last handler that it met.
        is_whole = bool(stack) and stack[-1][0] is self._outermost
        return noted if is_whole and all(_has_let_through(*each) for each in stack) else None


def _drop_our_frames(error: BaseException) -> None:
    """Those that only stand in for torch's, or raise the stop's exception."""
    step = error.__traceback__
    while step and (inner := step.tb_next):
        file = inner.tb_frame.f_code.co_filename
        if file in calls.files or (is_ours(file) and not isinstance(error, Exception)):
            step.tb_next = inner.tb_next
        else:
            step = inner


def _has_let_through(frame: FrameType, place: int) -> bool:
    from opcode import opname

    name, argument = frame.f_code.co_code[frame.f_lasti : frame.f_lasti + 2]
    is_raised_again = opname[name] == "RERAISE" or (opname[name], argument) == ("RAISE_VARARGS", 0)
    return frame.f_lasti == place or is_raised_again


def _is_bootstrap(frame: FrameType) -> bool:
    return (module_of(frame), frame.f_code.co_name) == ("multiprocessing.process", "_bootstrap")


def _outermost() -> FrameType | None:
    """That of the script, or of a process's `run`. In a greenlet there is none."""
    stack = list(outwards(sys._getframe()))
    if run := next((each for each in stack if each.f_back and _is_bootstrap(each.f_back)), None):
        return run
    return stack[-1] if module_of(stack[-1]) in ("__main__", "runpy") else None
