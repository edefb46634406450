"""Calls that another process makes, by unpickling them."""

from importlib import import_module
from typing import Any


class Deferred:
    """Unpickles as the result of a call."""

    def __init__(self, function: Any, *arguments: object) -> None:
        self._reduced = function, arguments

    def __reduce__(self) -> Any:
        return self._reduced

    def __call__(self) -> None:
        raise TypeError("only for pickling")  # which insists that a function be callable


def by_name(name: str) -> Deferred:
    """Such as "_rank.function.main". The supervisor imports none of the rank's code."""
    module, _, name = name.rpartition(".")
    return Deferred(getattr, Deferred(import_module, f"nccl_spawn.{module}"), name)
