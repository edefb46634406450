"""Tells whether the threads and children that keep a rank from exiting work, or only wait."""

import re
import sys
import threading
from types import FrameType
from typing import NamedTuple

from .._protocol import frames
from .._system import process

_WAITS = {"wait", "wait_for", "join", "_wait_for_tstate_lock", "acquire", "__enter__", "get"}
_WAITING_MODULES = {"threading", "queue", "multiprocessing.queues", "multiprocessing.synchronize"}
_LISTENING_MODULES = {"selectors", "socket", "multiprocessing.connection"}
# A bare lock or a SimpleQueue has no frame of its own.
_WAITING_LINE = r"\.(acquire|get)\(|^\s*with [\w.]+:"
_IDLE = 0.25  # one look can fall between two threads that hand work to each other


class Threads(NamedTuple):
    working: str | None = None  # names one
    wake_within: float = 0  # seconds, by when each short timed wait has run out


class Idleness:
    """Follows the looks at the threads, to tell when nothing more will come of them."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._timer = 0.0  # the longest that an idle thread is given to wake by itself

    def has_lasted(self, threads: Threads, now: float) -> bool:
        self._since = None if threads.working else self._since or now
        self._timer = 0 if threads.working else max(self._timer, threads.wake_within)
        return now - (self._since or now) >= _IDLE + self._timer


def look_at_threads(longest_timer: float | None) -> Threads:
    """A daemon thread counts too, since the others may be waiting for its result.

    With no `longest_timer` the signal was a fatal one, so under torch no thread would have run on.
    Else a shorter timer, or a daemon's input, may be what a save is waiting for.
    """
    tops, timers = sys._current_frames(), [0.0]
    # Not enumerate(), whose lock may be a library's.
    threads = list(threading._active.values())  # type: ignore[attr-defined]
    for thread in sorted(threads, key=lambda each: each.daemon):
        top = tops.get(thread.ident)
        if thread is threading.main_thread() or (thread.daemon and top is None):
            continue
        if top is None or not only_waits(thread, top, thread.daemon and longest_timer is None):
            place = frames.where(frames.stack_of(top))
            return Threads(f"thread {thread.name!r}" + f" at {place}" * bool(place))
        if longest_timer and not thread.daemon and frames.module_of(top) in _WAITING_MODULES:
            timeout = top.f_locals.get("timeout")
            if isinstance(timeout, int | float) and timeout <= longest_timer:
                timers.append(timeout)
    return Threads(None, max(timers))


def working_child() -> str | None:
    children = getattr(sys.modules.get("multiprocessing.process"), "_children", ())
    for child in list(children):
        pid = getattr(child._popen, "pid", None)
        if pid and not child.daemon and process.Process.of(pid).stat():
            return f"child {child.name!r} (pid {pid})"
    return None


def only_waits(thread: threading.Thread, top: FrameType, may_listen: bool) -> bool:
    import linecache

    # A queue of multiprocessing's waits by listening.
    callers = (f for f in frames.outwards(top) if frames.module_of(f) not in _LISTENING_MODULES)
    frame = next(callers, None)
    if frame is not top and may_listen:
        return True
    if frame and frames.module_of(frame) in _WAITING_MODULES and frame.f_code.co_name in _WAITS:
        return True
    line = linecache.getline(top.f_code.co_filename, top.f_lineno or 0)
    now = process.stat(thread.native_id or 0)
    return bool(now and now.state == "S" and re.search(_WAITING_LINE, line))
