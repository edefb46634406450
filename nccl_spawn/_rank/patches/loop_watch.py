"""Notices a script that swallows the exception of a fatal signal and goes back to its work.

Only the frames that were interrupted are traced, and only from then on. Looking at the stack now
and then would not do: it cannot tell a new round of a loop from a save that follows the loop.
"""

import sys
from collections.abc import Callable
from functools import cached_property
from types import FrameType
from typing import TYPE_CHECKING, Any

from ..._protocol.frames import is_ours, is_standard, outwards
from ..._system.pristine import time

if TYPE_CHECKING:
    import ast

_LOOPING = 0.5
_previous: list[Any] = []  # the trace function that ours has replaced


def install(is_handling: Callable[[], bool], on_return: Callable[[FrameType], None]) -> None:
    """Call on the main thread, just before the exception is raised."""
    for frame in outwards(sys._getframe()):
        file = frame.f_code.co_filename
        if not (is_ours(file) or is_standard(file) or isinstance(frame.f_trace, _Interrupted)):
            frame.f_trace = _Interrupted(frame, is_handling, on_return)
    if sys.gettrace() is not _skip_frame:
        _previous[:] = [sys.gettrace()]
        sys.settrace(_skip_frame)


def uninstall() -> None:
    if sys.gettrace() is _skip_frame:
        for frame in outwards(sys._getframe()):
            frame.f_trace = None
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
        self._heads_passed: dict[int, float] = {}

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        line = frame.f_lineno or 0
        if event == "line" and self._is_handling():
            self._caught_at = line
        elif event == "line" and line <= self._line and self._is_back(line, frame.f_lasti):
            self._on_return(frame)
        return self

    def _is_back(self, line: int, offset: int) -> bool:
        """At the same line, in the `try` that caught it, or still going round a loop."""
        import ast

        is_earlier = offset <= self._offset
        # Coming back to a comprehension's line may only be to find that it has no more items.
        if any(isinstance(block, ast.expr) for block in self._blocks):
            return is_earlier and self._goes_round(offset)
        if is_earlier and line == self._line:
            return True
        for block in self._blocks:
            if isinstance(block, ast.Try):
                handlers = range(_last_line(block) + 1, (block.end_lineno or 0) + 1)
                is_in_it = is_earlier and block.lineno < line and self._caught_at in handlers
                if is_in_it and not self._is_way_out(block, line):
                    return True
            elif line == block.lineno:
                return self._goes_round(offset)
        return False

    def _goes_round(self, offset: int) -> bool:
        """Not at once: with a flag set, an outer loop runs out its rounds in no time."""
        now = time.monotonic()
        return now - self._heads_passed.setdefault(offset, now) > _LOOPING

    def _is_way_out(self, block: "ast.Try", line: int) -> bool:
        """Whether the line is part of something like `if stop: save(); break`."""
        import ast

        return any(
            isinstance(each, ast.If)
            and isinstance(each.body[-1], ast.Break | ast.Return | ast.Raise)
            and each.lineno <= line <= _last_line(each) < self._line
            for each in block.body
        )

    @cached_property
    def _blocks(self) -> "list[ast.stmt | ast.expr]":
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
        kinds = ast.Try, ast.For, ast.While, ast.ListComp, ast.SetComp, ast.DictComp
        blocks = (n for n in ast.walk(tree) if isinstance(n, (*kinds, ast.GeneratorExp)))
        return [n for n in blocks if self._first_line <= n.lineno <= self._line <= _last_line(n)]


def _last_line(block: "ast.stmt | ast.expr") -> int:
    """Of its first body, without `else` or `except`."""
    return getattr(block, "body", [block])[-1].end_lineno or 0
