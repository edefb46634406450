"""Keeps torch from printing its C++ frames when a stop takes a rank's store away."""

from contextlib import suppress
from os.path import dirname
from sys import modules

from ..current import CurrentRank
from ..groups import communicators
from ..waits import blocking

_ERROR = 2  # that text is a warning


def install(rank: CurrentRank) -> None:
    """Only in a rank that is making a group, or has none yet."""
    is_starting = not communicators.is_live(None) or blocking.new_group(blocking.main_frame(rank))
    if not is_starting or communicators.C10D not in modules:
        return
    import ctypes

    with suppress(OSError, ValueError):
        library = ctypes.CDLL(f"{dirname(modules['torch'].__file__ or '')}/lib/libc10.so")
        level = ctypes.c_int.in_dll(library, "FLAGS_caffe2_log_level")
        level.value = _ERROR if level.value == _ERROR - 1 else level.value  # else it was chosen
