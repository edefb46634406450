"""Tells a native call that computes, or moves data, from one that only waits."""

import os
import posix  # `os.listdir` may be a test's mock
from contextlib import suppress

from .._system import process
from .._system.pristine import thread
from .group_use import own_threads

_WINDOW = 0.5
_TICKS = 3  # of 10 ms, on one thread. An idle Gloo thread wakes often, but takes far less


class CpuMeter:
    """Of the main thread and those that native code started, which work for it."""

    def __init__(self) -> None:
        self._before: dict[int, int] = {}
        self._since = 0.0

    def has_advanced(self, now: float) -> bool:
        ticks = _ticks()
        is_recent = now - self._since <= 2 * _WINDOW  # else Python may have run since, unseen
        gains = (used - self._before.get(each, used) for each, used in ticks.items())
        has_advanced = is_recent and any(gain >= _TICKS for gain in gains)
        if has_advanced or now - self._since >= _WINDOW:
            self._before, self._since = ticks, now
        return has_advanced

    def forget(self) -> None:
        self._before, self._since = {}, 0.0


def gloo_ticks() -> int | None:
    """The CPU time of the threads that do a Gloo operation's work. None if one is at it now."""
    pid, total = os.getpid(), 0
    for each in map(int, posix.listdir("/proc/self/task")):
        if each == pid or process.read(pid, f"task/{each}/comm") == b"pt_gloo_runloop\n":
            fields = process.stat_fields(pid, f"task/{each}/stat")
            if fields[0] != b"S":
                return None
            total += sum(map(int, fields[11:13]))
    return total


def _ticks() -> dict[int, int]:
    others = {thread.get_native_id(), *(each.native_id for each, _ in own_threads())}
    ticks = {}
    with suppress(OSError):  # there may be no descriptor to spare
        for each in set(map(int, posix.listdir("/proc/self/task"))) - others:
            fields = process.stat_fields(os.getpid(), f"task/{each}/stat")
            ticks[each] = sum(map(int, fields[11:13]))
    return ticks
