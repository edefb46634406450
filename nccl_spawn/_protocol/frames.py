"""Tells the user's stack frames from those of libraries."""

import os
from collections.abc import Iterator, Sequence
from types import FrameType

from .messages import Frame

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def stack_of(top: FrameType | None) -> tuple[Frame, ...]:
    stack = reversed(list(outwards(top)))
    return tuple(Frame(f.f_code.co_filename, f.f_lineno or 0, f.f_code.co_name) for f in stack)


def without_launcher(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Drop the outer frames that started the rank, and those of our signal handlers."""
    frames = _after_entry(frames)
    for index, frame in enumerate(frames):
        if not (is_ours(frame.file) or is_standard(frame.file)):
            return [each for each in frames[index:] if not is_ours(each.file)]
    return frames[-3:]


def where(frames: Sequence[Frame]) -> str:
    """The innermost line of the user's own code, such as "train.py:88"."""
    own = innermost_own(frames)
    return f"{os.path.basename(own.file)}:{own.line}" if own else ""


def innermost_own(frames: Sequence[Frame]) -> Frame | None:
    inner = [frame for frame in reversed(_after_entry(frames)) if not is_ours(frame.file)]
    inner = [frame for frame in inner if not is_standard(frame.file)]
    own = [frame for frame in inner if not is_library(frame.file)] or inner
    return own[0] if own else None


def _after_entry(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Every rank's interpreter is started with `python -c`."""
    return frames[1:] if frames and frames[0].file == "<string>" else frames


def is_library(file: str) -> bool:
    return "-packages" + os.sep in file


def is_standard(file: str) -> bool:
    return file.startswith("<frozen") or (file.startswith(_STANDARD) and "-packages" not in file)
