"""Makes named tuples fit to be messages, events and actions.

Frozen dataclasses would do, but importing and defining them slows the start of every rank.
"""

from typing import Any, TypeVar

T = TypeVar("T", bound=type)


def _equal(self: tuple[Any, ...], other: Any) -> bool:
    return type(self) is type(other) and tuple.__eq__(self, other)


def record(cls: T) -> T:
    """A record equals only one of its own class, and is true even if it has no fields."""
    methods = {
        "__eq__": _equal,
        "__ne__": lambda self, other: not _equal(self, other),
        "__bool__": lambda self: True,
    }
    for name, method in methods.items():
        setattr(cls, name, method)
    return cls
