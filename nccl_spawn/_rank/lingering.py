"""Tells whether the threads and children that keep a rank from exiting work, or only wait."""

import re
import sys
import threading
from types import FrameType

from .._protocol import frames
from .._system import process

_WAITS = {"wait", "wait_for", "join", "_wait_for_tstate_lock", "acquire", "__enter__", "get"}
_WAITING_MODULES = {"threading", "queue", "multiprocessing.queues", "multiprocessing.synchronize"}
_LISTENING_MODULES = {"selectors", "socket", "multiprocessing.connection"}
# A bare lock or a SimpleQueue has no frame of its own.
_WAITING_LINE = r"\.(acquire|get)\(|^\s*with [\w.]+:"


def working_thread() -> str | None:
    """Name one. A daemon thread counts too, since the others may be waiting for its result."""
    tops = sys._current_frames()
    # Not enumerate(), whose lock may be a library's.
    threads = list(threading._active.values())  # type: ignore[attr-defined]
    for thread in sorted(threads, key=lambda each: each.daemon):
        top = tops.get(thread.ident)
        if thread is threading.main_thread() or (thread.daemon and top is None):
            continue
        if top is None or not _only_waits(thread, top):
            place = frames.where(frames.stack_of(top))
            return f"thread {thread.name!r}" + f" at {place}" * bool(place)
    return None


def working_child() -> str | None:
    children = getattr(sys.modules.get("multiprocessing.process"), "_children", ())
    for child in list(children):
        pid = getattr(child._popen, "pid", None)
        if pid and not child.daemon and process.Process.of(pid).stat():
            return f"child {child.name!r} (pid {pid})"
    return None


def _only_waits(thread: threading.Thread, top: FrameType) -> bool:
    import linecache

    frame: FrameType | None = top
    while frame and _module(frame) in _LISTENING_MODULES:  # as under multiprocessing's queues
        frame = frame.f_back
    if frame is not top and thread.daemon:
        return True
    if frame and _module(frame) in _WAITING_MODULES and frame.f_code.co_name in _WAITS:
        return True
    line = linecache.getline(top.f_code.co_filename, top.f_lineno or 0)
    now = process.stat(thread.native_id or 0)
    return bool(now and now.state == "S" and re.search(_WAITING_LINE, line))


def _module(frame: FrameType) -> object:
    return frame.f_globals.get("__name__")
