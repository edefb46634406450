"""Notices a script that swallows the exception of a fatal signal and goes back to its work.

Only the frames that were interrupted are traced, and only from then on. Looking at the stack now
and then would not do: it cannot tell a new round of a loop from a save that follows the loop.
"""

import sys
from collections.abc import Callable
from functools import cached_property
from types import FrameType
from typing import TYPE_CHECKING, Any

from ..._protocol.frames import is_ours, is_standard

if TYPE_CHECKING:
    import ast

_previous: list[Any] = []  # the trace function that ours has replaced


def install(is_handling: Callable[[], bool], on_return: Callable[[FrameType], None]) -> None:
    """Call on the main thread, just before the exception is raised."""
    frame: FrameType | None = sys._getframe()
    while frame:
        file = frame.f_code.co_filename
        if not (is_ours(file) or is_standard(file) or isinstance(frame.f_trace, _Interrupted)):
            frame.f_trace = _Interrupted(frame, is_handling, on_return)
        frame = frame.f_back
    if sys.gettrace() is not _skip_frame:
        _previous[:] = [sys.gettrace()]
        sys.settrace(_skip_frame)


def uninstall() -> None:
    if sys.gettrace() is _skip_frame:
        frame: FrameType | None = sys._getframe()
        while frame:
            frame.f_trace, frame = None, frame.f_back
        sys.settrace(_previous.pop())


def _skip_frame(frame: FrameType, event: str, argument: object) -> None:
    return None


class _Interrupted:
    """The trace function of one frame. It holds no frame, which would keep open files alive."""

    def __init__(
        self,
        frame: FrameType,
        is_handling: Callable[[], bool],
        on_return: Callable[[FrameType], None],
    ) -> None:
        self._file, self._line = frame.f_code.co_filename, frame.f_lineno or 0
        self._offset, self._first_line = frame.f_lasti, frame.f_code.co_firstlineno
        self._is_handling, self._on_return = is_handling, on_return
        self._caught_at = 0
        self._heads_passed: set[int] = set()

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        line = frame.f_lineno or 0
        if event == "line" and self._is_handling():
            self._caught_at = line
        elif event == "line" and line <= self._line and self._is_back(line, frame.f_lasti):
            self._on_return(frame)
        return self

    def _is_back(self, line: int, offset: int) -> bool:
        """At the same line, in the `try` that caught it, or twice round a loop that holds them."""
        import ast

        is_earlier = offset <= self._offset
        if is_earlier and line == self._line:
            return True
        for block in self._blocks:
            if isinstance(block, ast.Try):
                handlers = range(_last_line(block) + 1, (block.end_lineno or 0) + 1)
                if is_earlier and block.lineno <= line and self._caught_at in handlers:
                    return True
            elif line == block.lineno:
                again = offset in self._heads_passed
                self._heads_passed.add(offset)
                return again
        return False

    @cached_property
    def _blocks(self) -> "list[ast.Try | ast.For | ast.While]":
        """Those around the interrupted line. None if the source is gone, or has been edited."""
        import ast
        import linecache
        import warnings

        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                tree = ast.parse("".join(linecache.getlines(self._file)))
        except (SyntaxError, ValueError):
            return []
        blocks = (n for n in ast.walk(tree) if isinstance(n, ast.Try | ast.For | ast.While))
        return [n for n in blocks if self._first_line <= n.lineno <= self._line <= _last_line(n)]


def _last_line(block: "ast.Try | ast.For | ast.While") -> int:
    return block.body[-1].end_lineno or 0
