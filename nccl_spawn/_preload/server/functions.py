"""Forked ranks of run() and of marked tests, which are multiprocessing's processes."""

import os
import sys
from multiprocessing import resource_tracker, spawn, util  # noqa: F401
from typing import NoReturn

from ..._rank import captured, function, results  # noqa: F401  each rank would import them

_inherited: list[int] = []


class Inherited:
    """What a descriptor unpickles as."""

    def __init__(self, index: int) -> None:
        self._index = index

    def detach(self) -> int:
        return _inherited[self._index]


def prepare(path: list[str], argv: list[str]) -> None:
    """In the server, before the imports."""
    sys.path[:], sys.argv = path, argv


def enter(is_brief: bool, fds: list[int]) -> NoReturn:
    """A brief rank runs its exit handlers, and does not unload its modules."""
    *_inherited[:], data, sentinel, tracker = fds
    resource_tracker._resource_tracker._fd = tracker  # type: ignore[attr-defined]
    code = spawn._main(data, sentinel)
    if is_brief:
        os._exit(code)
    sys.exit(code)
