"""Our own threads. They take no signals, so that those wake the main thread."""

import signal
import sys
import threading
from collections.abc import Callable
from types import FrameType

from .pristine import thread


def _refuse_signals() -> None:
    faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
    signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)


def background(role: str, work: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread, on the supervisor's side."""
    starter = thread.get_ident()

    def run() -> None:
        if thread.get_ident() != starter:  # under gevent it is a greenlet of the caller's thread
            _refuse_signals()
        work()

    started = threading.Thread(target=run, name=f"nccl_spawn {role}", daemon=True)
    started.start()
    return started


class Flag:
    """threading.Event, for threads that `threading` does not know."""

    def __init__(self) -> None:
        self.is_set = False
        self._first, self._gate = thread.allocate_lock(), thread.allocate_lock()
        self._gate.acquire()

    def set(self) -> None:
        self.is_set = True
        if self._first.acquire(blocking=False):
            self._gate.release()

    def wait(self, seconds: float | None = None) -> bool:
        if not self.is_set and self._gate.acquire(True, -1 if seconds is None else max(0, seconds)):
            self._gate.release()
        return self.is_set


def unlisted(work: Callable[[], object]) -> Flag:
    """Start a thread that a script cannot list, join or patch. The flag is set when it is done."""
    done = Flag()

    def run() -> None:
        try:
            _refuse_signals()
            work()
        finally:
            done.set()

    thread.start_new_thread(run, ())
    return done


def tops_of_others() -> dict[int, FrameType]:
    """The innermost frame of each thread but this one.

    With this one's, a caller that holds them would be in a cycle, and keep the script's tensors
    until the next garbage collection.
    """
    tops = sys._current_frames()
    del tops[thread.get_ident()]
    return tops
