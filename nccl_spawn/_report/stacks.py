"""Stack frames as text."""

import os
from collections.abc import Sequence
from itertools import groupby

from .._protocol.frames import is_library, is_ours, is_standard, without_launcher
from .._protocol.messages import Frame
from . import wording

_DEPTH = 12


def render(frames: Sequence[Frame]) -> str:
    return _clipped(list(map(_in_full, without_launcher(frames))))


def folded(frames: Sequence[Frame]) -> str:
    """The script's own frames, with one line for each stretch of its libraries'."""
    shown = without_launcher(frames)
    if not has_script(shown):  # it is installed as one
        return _clipped(list(map(_in_full, shown)), _DEPTH // 2)
    parts: list[list[str]] = []
    for is_own, run in ((is_own, list(run)) for is_own, run in groupby(shown, _is_own)):
        parts += map(_in_full, run) if is_own else [[f"    {one_line(run)}"]]
    return _clipped(parts)


def has_script(frames: Sequence[Frame]) -> bool:
    return any(map(_is_own, without_launcher(frames)))


def _is_own(frame: Frame) -> bool:
    return not (is_library(frame.file) or is_standard(frame.file) or is_ours(frame.file))


def _in_full(frame: Frame) -> list[str]:
    import linecache

    source = linecache.getline(frame.file, frame.line).strip()
    heading = f'    File "{frame.file}", line {frame.line}, in {frame.function}'
    return [heading, f"      {source}"] if source else [heading]


def one_line(frames: Sequence[Frame]) -> str:
    packages = ", ".join(list(dict.fromkeys(map(_package, frames)))[:3])
    last, count = frames[-1], f"{len(frames)} frame{'s' * (len(frames) > 1)}"
    place = f"{os.path.basename(last.file)}:{last.line}"
    return wording.printable(f"[{count} of {packages}, ending in {last.function} at {place}]")


def _package(frame: Frame) -> str:
    inside = frame.file.rpartition("-packages" + os.sep)[2]
    return inside.partition(os.sep)[0].removesuffix(".py") if is_library(frame.file) else "Python"


def _clipped(parts: list[list[str]], depth: int = _DEPTH) -> str:
    if len(parts) > depth:
        parts = [*parts[: depth // 2], ["    ..."], *parts[-depth // 2 :]]
    return "\n".join(wording.printable(line) for part in parts for line in part)
