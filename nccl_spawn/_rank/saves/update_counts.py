"""How many updates each live optimizer has made."""

from typing import Any
from weakref import ref

_counts: dict[int, tuple["ref[Any]", int]] = {}  # by the optimizer's id


def add(optimizer: Any) -> None:
    key, counts = id(optimizer), _counts
    watch, before = counts.get(key) or (ref(optimizer, lambda _: counts.pop(key, None)), 0)
    counts[key] = watch, before + 1


def read() -> frozenset[int]:
    return frozenset(number for _, number in list(_counts.values())) or frozenset([0])
