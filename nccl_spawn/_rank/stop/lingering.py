"""What keeps a rank from exiting: a child, or threads, which may work or only wait."""

import re
import sys
import threading
from types import FrameType

from ..._protocol import frames
from ..._system import process
from ..._system.threads import tops_of_others

_WAITS = {"wait", "wait_for", "join", "_wait_for_tstate_lock", "acquire", "__enter__", "get"}
_WAITING_MODULES = {"threading", "queue", "multiprocessing.queues", "multiprocessing.synchronize"}
_LISTENING_MODULES = {"selectors", "socket", "multiprocessing.connection"}
# A bare lock or a SimpleQueue has no frame of its own.
_WAITING_LINE = r"\.(acquire|get)\(|^\s*with [\w.]+:"
_IDLE = 0.25  # one look can fall between two threads that hand work to each other


class IdleThreads:
    def __init__(self) -> None:
        self._since: float | None = None

    def have_lasted(self, are_idle: bool, now: float) -> bool:
        self._since = (self._since or now) if are_idle else None
        return now - (self._since or now) >= _IDLE


def working_thread() -> str | None:
    """A daemon thread counts too, since the others may be waiting for its result."""
    tops = tops_of_others()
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


def awaited_child() -> str | None:
    children = list(getattr(sys.modules.get("multiprocessing.process"), "_children", ()))
    return next((f"process {each.name!r}" for each in children if not each.daemon), None)


def _only_waits(thread: threading.Thread, top: FrameType) -> bool:
    import linecache

    # A queue of multiprocessing's waits by listening.
    callers = (f for f in frames.outwards(top) if frames.module_of(f) not in _LISTENING_MODULES)
    frame = next(callers, None)
    if frame is not top and thread.daemon:
        return True
    if frame and frames.module_of(frame) in _WAITING_MODULES and frame.f_code.co_name in _WAITS:
        return True
    line = linecache.getline(top.f_code.co_filename, top.f_lineno or 0)
    now = process.stat(thread.native_id or 0)
    return bool(now and now.state == "S" and re.search(_WAITING_LINE, line))
