"""Stack frames as text."""

import os
import re
from collections.abc import Sequence
from itertools import groupby

from .._protocol.frames import is_library, is_ours, is_own, place, without_launcher
from .._protocol.messages import Frame
from . import wording

_DEPTH = 12
_WAY = 6
_PLUMBING = re.compile(
    r"^(run|call|advance|inner|closure|fn|<.*>)$|wrap|decorat|hook|^call_|_impl$"
)


def render(frames: Sequence[Frame], with_source: bool = True) -> str:
    return _clipped([_in_full(each, with_source) for each in without_launcher(frames)])


def shared_depth(stacks: Sequence[Sequence[Frame]]) -> int | None:
    """How many frames the ranks have in common, if they then part."""
    kinds = {tuple(without_launcher(each)) for each in stacks if has_script(each)}
    levels = enumerate(zip(*kinds, strict=False))
    return next((depth for depth, level in levels if len(set(level)) > 1), None)


def folded(frames: Sequence[Frame], parting: int | None = None) -> str:
    """The script's own frames, with one line for each stretch of its libraries'.

    The frame at which it parts from the other ranks is shown too.
    """
    shown = without_launcher(frames)
    if not has_script(shown):  # it is installed as one
        return _clipped(list(map(_in_full, shown)), _DEPTH // 2)
    there = shown[parting:][:1] if parting is not None else ()
    is_telling = any(not (is_own(each) or "/torch/" in each.file) for each in there)
    marked = [(is_own(each) or (is_telling and i == parting), each) for i, each in enumerate(shown)]
    parts: list[list[str]] = []
    depth = 0
    for is_full, pairs in groupby(marked, lambda pair: pair[0]):
        run = [frame for _, frame in pairs]
        is_apart = is_telling and depth == (parting or 0) + 1
        parts += map(_in_full, run) if is_full else [[f"    {one_line(run, is_apart)}"]]
        depth += len(run)
    return _clipped(parts)


def has_script(frames: Sequence[Frame]) -> bool:
    return any(map(is_own, frames))


def _in_full(frame: Frame, with_source: bool = True) -> list[str]:
    import linecache

    source = linecache.getline(frame.file, frame.line).strip() if with_source else ""
    heading = f'    File "{frame.file}", line {frame.line}, in {frame.function}'
    return [heading, f"      {source}"] if source else [heading]


def one_line(frames: Sequence[Frame], with_way: bool = False) -> str:
    frames = [each for each in frames if not is_ours(each.file)] or frames
    way = f", through {', '.join(names)}" if with_way and (names := _way(frames[:-1])) else ""
    packages = ", ".join(list(dict.fromkeys(map(_package, frames)))[:3])
    last, count = frames[-1], f"{len(frames)} frame{'s' * (len(frames) > 1)}"
    text = f"[{count} of {packages}{way}, ending in {last.function} at {place(last)}]"
    return wording.printable(text)


def _way(frames: Sequence[Frame]) -> list[str]:
    """The functions whose names say what is being done."""
    named = (each.function.strip("_") for each in frames if "/torch/" not in each.file)
    telling = list(dict.fromkeys(name for name in named if not _PLUMBING.search(name)))
    return telling if len(telling) <= _WAY else [*telling[: _WAY - 2], *telling[-2:]]


def _package(frame: Frame) -> str:
    inside = frame.file.rpartition("-packages" + os.sep)[2]
    name = inside.partition(os.sep)[0].removesuffix(".py") or "compiled code"
    return name if is_library(frame.file) else "Python"


def _clipped(parts: list[list[str]], depth: int = _DEPTH) -> str:
    if len(parts) > depth:
        parts = [*parts[: depth // 2], ["    ..."], *parts[-depth // 2 :]]
    return "\n".join(wording.printable(line) for part in parts for line in part)
