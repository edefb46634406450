"""Runs the first steps of the interpreter's exit early, and gives the process its exit status."""

import atexit
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import NoReturn

from ..._system.signals import STOPS
from ..pending import PendingException


def finish_users_work(pending: PendingException) -> None:
    """Join threads and run exit handlers now, while the groups are still usable."""
    steps = [threading._shutdown, atexit._run_exitfuncs]  # type: ignore[attr-defined]
    if util := sys.modules.get("multiprocessing.util"):
        steps.append(util._exit_function)
    for step in steps:
        with suppress(KeyboardInterrupt, SystemExit):
            try:
                pending.shielded = False
                step()
            finally:
                pending.shielded = True


def leave(code: int, at_once: bool) -> NoReturn:
    """`code` is negative for a signal. `at_once` skips the rest of the interpreter's exit."""
    for signum in STOPS:
        signal.signal(signum, signal.SIG_DFL if signum == -code else signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    if code < 0:
        _die_by_signal(-code, at_once)
    if at_once:
        os._exit(code)
    sys.exit(code if code >= 0 else 128 - code)


def _die_by_signal(signum: int, at_once: bool) -> None:
    """Give the exit status of a process that the signal killed, after a normal interpreter exit."""
    import resource

    if signum == signal.SIGQUIT:  # a core of a process that has cleaned up shows nothing
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if at_once:
        signal.raise_signal(signum)
    with suppress(ImportError, AttributeError):
        import ctypes

        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signum), None)
        libc["__cxa_atexit"](libc.fflush, None, None)  # the last one registered runs first
