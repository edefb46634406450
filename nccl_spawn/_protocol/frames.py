"""Tells the user's stack frames from those of libraries."""

import os
from collections.abc import Iterator, Sequence
from types import FrameType

from .messages import Frame

_OURS = os.path.dirname(os.path.dirname(os.path.abspath(__file__))) + os.sep
_STANDARD = os.path.dirname(os.__file__) + os.sep
_OF_WORKERS = (
    "dataloader.py",
    "/multiprocess",
    "/concurrent/futures/",
    "/joblib/",
    "/subprocess.py",
)


def is_ours(file: str) -> bool:
    return file.startswith(_OURS)


def outwards(frame: FrameType | None) -> Iterator[FrameType]:
    while frame:
        yield frame
        frame = frame.f_back


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def frame_of(frame: FrameType) -> Frame:
    return Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name)


def stack_of(top: FrameType | None) -> tuple[Frame, ...]:
    return tuple(map(frame_of, outwards(top)))[::-1]


def without_launcher(frames: Sequence[Frame]) -> Sequence[Frame]:
    """Drop the outer frames that started the rank, and any of ours."""
    frames = [each for each in frames if not is_ours(each.file) and each.file != "<string>"]
    first = next((i for i, each in enumerate(frames) if not is_standard(each.file)), -3)
    return frames[first:]


def place(frame: Frame) -> str:
    return f"{os.path.basename(frame.file)}:{frame.line}"


def where(frames: Sequence[Frame]) -> str:
    """The innermost line of the user's own code, such as "train.py:88"."""
    own = innermost_own(frames)
    return place(own) if own else ""


def innermost_own(frames: Sequence[Frame]) -> Frame | None:
    inner = [
        each for each in reversed(frames) if not (is_ours(each.file) or is_standard(each.file))
    ]
    return next(filter(is_own, inner), inner[0] if inner else None)


def may_await_a_worker(frames: Sequence[Frame]) -> bool:
    return any(part in each.file for each in without_launcher(frames) for part in _OF_WORKERS)


def is_own(frame: Frame) -> bool:
    return is_own_file(frame.file)


def is_own_file(file: str) -> bool:
    return not (is_library(file) or is_standard(file) or is_ours(file))


def is_library(file: str) -> bool:
    return "-packages" + os.sep in file or os.sep + "torchinductor_" in file


def is_standard(file: str) -> bool:
    """Or generated, so that nobody could look it up."""
    is_generated = file.startswith(("<frozen", "<string>", "<eval_with_key"))
    return is_generated or (file.startswith(_STANDARD) and "-packages" not in file)
