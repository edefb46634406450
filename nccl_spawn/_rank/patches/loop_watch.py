"""Notices a script that swallows the exception of a fatal signal and goes back to its work.

It is back when it stands exactly where it was interrupted, in each frame of the user's. If that was
a line that is seldom run, it is back once it has gone on round the loop that holds the line.
"""

import sys
from collections.abc import Callable
from types import CodeType, FrameType
from typing import Any

from ..._protocol.frames import is_library, is_ours, is_standard, outwards
from ..._system.pristine import time

# A loop over a few stages is no training, nor is one that only runs out its rounds behind a flag.
_ROUNDS, _SECONDS = 10, 0.5
_previous: list[Any] = []  # the trace function that ours has replaced

Place = list[tuple[CodeType, int]]  # not frames, which would keep open files alive


def install(is_handling: Callable[[], bool], on_return: Callable[[FrameType], None]) -> None:
    """Call on the main thread, just before the exception is raised."""
    if isinstance(sys.gettrace(), _Watch) or not (frames := _users_frames(sys._getframe())):
        return
    watch = _Watch(_place(frames[0]), is_handling, on_return)
    for frame in frames:
        frame.f_trace = _Interrupted(watch, frame.f_lasti)
    _previous[:] = [sys.gettrace()]
    sys.settrace(watch)


def uninstall() -> None:
    if isinstance(sys.gettrace(), _Watch):
        for frame in outwards(sys._getframe()):
            frame.f_trace = None
        sys.settrace(_previous.pop())


def _users_frames(top: FrameType) -> list[FrameType]:
    """From the script's innermost one. Below that, libraries seldom take the same way twice."""
    named = ((frame, frame.f_code.co_filename) for frame in outwards(top))
    kept = [(frame, file) for frame, file in named if not (is_ours(file) or is_standard(file))]
    # Code that a library has generated is not the script's. The outermost is our `python -c`.
    kept = [(frame, file) for frame, file in kept if file != "<string>" or not frame.f_back]
    first = next((index for index, (_, file) in enumerate(kept) if not is_library(file)), 0)
    return [frame for frame, file in kept[first:] if file != "<string>"]


def _place(top: FrameType) -> Place:
    return [(frame.f_code, frame.f_lineno or 0) for frame in _users_frames(top)]


class _Watch:
    def __init__(
        self, place: Place, is_handling: Callable[[], bool], on_return: Callable[[FrameType], None]
    ) -> None:
        self._place, self.is_handling, self.on_return = place, is_handling, on_return

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        """Of new frames, only those of the interrupted function are followed."""
        code, line = self._place[0]
        is_there = event == "line" and frame.f_code is code and frame.f_lineno == line
        if is_there and not self.is_handling() and _place(frame) == self._place:
            self.on_return(frame)
        return self if frame.f_code is code else None


class _Interrupted:
    """The trace function of a frame that the exception has passed through."""

    def __init__(self, watch: _Watch, offset: int) -> None:
        self._watch, self._offset = watch, offset
        self._head, self._rounds, self._since = offset + 1, 0, 0.0

    def __call__(self, frame: FrameType, event: str, argument: object) -> Any:
        at = frame.f_lasti
        # Later code can be on that line too, such as the end of a `with`.
        if event != "line" or at > self._offset or self._watch.is_handling():
            return self
        self._watch(frame, event, argument)
        if at < self._head:
            self._head, self._rounds, self._since = at, 0, time.monotonic()
        self._rounds += at == self._head
        if (
            at == self._head
            and self._rounds > _ROUNDS
            and time.monotonic() > self._since + _SECONDS
        ):
            self._watch.on_return(frame)
        return self
