"""Spares the interpreter's exit its search for garbage, if nothing depends on that search.

With torch imported it takes a third of a second, and in a fork it copies every page as well. It
closes the files that were left open, and runs `__del__` and the `finally` of generators. Frozen
objects are not searched. What is then missed is native destructors, and weak references' callbacks.
"""

import atexit
import fcntl
import gc
import io
import os
import stat
import sys
from contextlib import suppress
from types import FunctionType, GeneratorType
from typing import Any

from ..._protocol import frames
from ..._system import descriptors

_CLOSED_AT_EXIT = GeneratorType, io.BufferedWriter, io.BufferedRWPair


def skip() -> None:
    """For a rank that torch's launchers would have killed."""
    if not _is_needed():
        gc.freeze()


class Preloaded:
    """Made in the fork server before its imports, so that it runs after their exit handlers."""

    def __init__(self) -> None:
        self._has_finalizers = False
        atexit.register(self._thaw)

    def freeze(self) -> None:
        """Else each rank's collector copies the pages of every imported object."""
        self._has_finalizers = _has_finalizers()
        gc.freeze()

    def _thaw(self) -> None:
        if self._has_finalizers or _is_needed():
            gc.unfreeze()


def _is_needed() -> bool:
    return any(map(_is_written, descriptors.listed() - {0, 1, 2})) or _has_finalizers()


def _is_written(fd: int) -> bool:
    with suppress(OSError):
        now, mode = os.stat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
        return mode != os.O_RDONLY and stat.S_ISREG(now.st_mode) and now.st_nlink > 0
    return False


def _has_finalizers() -> bool:
    """Among the objects that are not frozen."""
    objects = gc.get_objects()
    kinds = {id(kind): kind for kind in map(type, objects)}  # a metaclass may refuse a hash
    # nanobind, as in Triton, prints dozens of lines on what has not been freed.
    if any(kind.__name__ == "nb_func" for kind in kinds.values()):
        return True
    bases = (base for kind in kinds.values() for base in kind.__mro__)
    if any(type(vars(base).get("__del__")) is FunctionType for base in bases):
        return True
    return any(_is_open(each) for each in objects if issubclass(type(each), _CLOSED_AT_EXIT))


def _is_open(each: Any) -> bool:
    if type(each) is GeneratorType:
        return not frames.is_ours(each.gi_code.co_filename) and each.gi_frame is not None
    with suppress(ValueError):  # detached
        streams = (getattr(stream, "buffer", None) for stream in (sys.stdout, sys.stderr))
        return not each.closed and not any(each is stream for stream in streams)
    return False
