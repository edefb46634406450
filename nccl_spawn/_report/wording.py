"""Small pieces of text."""

import re
from collections.abc import Iterable
from itertools import groupby

from .._protocol.groups import GroupKey

# Control characters but for tab and newline, and those that reorder or break a line.
_ACTIVE = re.compile(r"[\0-\x08\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")
_MOST_NUMBERS = 16


def ranks(numbers: Iterable[int]) -> str:
    return numbered("rank", numbers)


def numbered(noun: str, numbers: Iterable[int]) -> str:
    """Such as "rank 1", "ranks 0 and 2" or "ranks 0-5 and 7"."""
    ordered = sorted(numbers)
    parts: list[str] = []
    for _, pairs in groupby(enumerate(ordered), lambda pair: pair[1] - pair[0]):
        run = [number for _, number in pairs]
        parts += [f"{run[0]}-{run[-1]}"] if len(run) > 3 else map(str, run)
    if len(parts) > _MOST_NUMBERS:
        return f"{len(ordered)} {noun}s ({', '.join(parts[:_MOST_NUMBERS])}, ...)"
    listed = " and ".join(filter(None, [", ".join(parts[:-1]), *parts[-1:]]))
    return f"{noun} {listed}" if len(ordered) == 1 else f"{noun}s {listed}"


def group(key: GroupKey) -> str:
    backend = "NCCL" if key.backend == "nccl" else "Gloo"
    name = printable(key.name, 12)
    return f"the default {backend} group" if name == "0" else f"{backend} group {name}"


def gpu(number: int, state: str, detail: str) -> str:
    return f"GPU {number} {state}" + f" ({detail})" * bool(detail)


def printable(text: str, limit: int = 300) -> str:
    """Escape what could move the cursor or forge a line: others choose their command lines."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text[:limit])
    return shown + "..." * (len(text) > limit)


def inert(text: str) -> str:
    """Lines of text, with what a terminal would act on escaped."""
    return _ACTIVE.sub(lambda found: ascii(found[0])[1:-1], text.replace("\r\n", "\n"))


def clipped(text: str, limit: int = 16_000) -> str:
    if len(text) <= limit:
        return text
    half = limit // 2
    return f"{text[:half]}\n[{len(text) - 2 * half:,} characters left out]\n{text[-half:]}"


def size(count: int) -> str:
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
