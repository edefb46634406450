"""Lets a rank of run() pickle the script's functions and classes, which it has only by value.

A loader's workers need them, and have no script to import.
"""

import io
import pickle
import sys
from collections.abc import Iterable
from multiprocessing import reduction
from typing import Any

from ..._protocol.by_value import ValuePickler, is_definition, is_in_main
from .. import current


def install(definitions: Iterable[Any]) -> None:
    _name(definitions)
    reduction.ForkingPickler.reducer_override = _for_child  # type: ignore[method-assign]


def _name(definitions: Iterable[Any]) -> None:
    for each in definitions:
        setattr(sys.modules["__main__"], each.__qualname__, each)


class _Noting(ValuePickler):
    """Lists what the child must name, so that it can send instances back."""

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self.definitions: list[Any] = []

    def reducer_override(self, value: Any) -> Any:
        self.definitions += [value] * (is_definition(value) and is_in_main(value))
        return super().reducer_override(value)


def _for_child(pickler: object, value: Any) -> Any:
    """A spawned child has no script to import. A forked one has the names, and sends by those."""
    if not (current.rank and is_definition(value) and _needs_copy(value)):
        return NotImplemented
    noting = _Noting(file := io.BytesIO())
    noting.dump(value)
    noting.dump(noting.definitions[:])
    return _load, (file.getvalue(),)


def _needs_copy(definition: Any) -> bool:
    module = definition.__module__
    return module == "__main__" or (module is not None and module not in sys.modules)


def _load(data: bytes) -> object:
    unpickler = pickle.Unpickler(io.BytesIO(data))
    value, main = unpickler.load(), vars(sys.modules["__main__"])
    _name(each for each in unpickler.load() if each.__qualname__ not in main)
    return value
