"""Runs the first steps of the interpreter's exit early, and gives the process its exit status.

So threads and exit handlers finish before the groups are destroyed.
"""

import atexit
import os
import signal
import sys
import threading
from contextlib import suppress
from typing import Any

from ..._system import process
from ..._system.pristine import time
from ..current import CurrentRank
from ..saves.threads import wait_for_saves
from . import last_collection, signal_handlers, wake_up

_FLUSH = 2.0


def finish_users_work(rank: CurrentRank, failed: bool) -> None:
    """Join threads and run exit handlers now, while the groups are still usable."""
    join = threading._shutdown  # type: ignore[attr-defined]
    # In a fork that we did not make they are its parent's.
    is_others_fork = rank.origin == "attached" and (now := process.stat(os.getpid())) and now.forked
    steps = [join, bool if is_others_fork else atexit._run_exitfuncs]
    if util := sys.modules.get("multiprocessing.util"):
        # This multiprocessing ends its daemon children first, and a thread may be waiting for that.
        early = not rank.exits_as_script and sys.version_info < (3, 13) and not failed
        steps.insert(0 if early else 2, util._exit_function)
        if rank.would_be_dead:
            _limit_queue_flushes(util)
        if rank.would_be_dead and not rank.spec.signals_groups:
            util.Finalize(None, _forget_children, (rank,), exitpriority=0)  # just before the joins
    pending = rank.pending
    for step in steps:
        wait_for_saves(rank, failed)
        with suppress(KeyboardInterrupt, SystemExit):
            try:
                pending.shielded, pending.joins_threads = False, step is join
                step()
            finally:
                pending.shielded, pending.joins_threads = True, False
    # A join that was cut short would start again at the real exit.
    threading._shutdown = lambda: None  # type: ignore[attr-defined]


def _forget_children(rank: CurrentRank) -> None:
    """They have had no signal. Those of torch's spawn get one when their parent has died."""
    children = sys.modules["multiprocessing.process"]._children
    awaited = {each for each in children if not each.daemon}
    children -= awaited
    rank.leaves_children = bool(awaited)


def _limit_queue_flushes(util: Any) -> None:
    """multiprocessing waits until what was put on a queue has been read, perhaps by nobody."""
    deadline = 0.0

    def join(reference: Any) -> None:
        nonlocal deadline
        deadline = deadline or time.monotonic() + _FLUSH
        if feeder := reference():
            feeder.join(max(0, deadline - time.monotonic()))

    for finalizer in list(util._finalizer_registry.values()):
        if getattr(finalizer._callback, "__qualname__", "") == "Queue._finalize_join":
            finalizer._callback = join


def set_status(rank: CurrentRank, code: int, at_once: bool) -> None:
    """`code` is negative for a signal. `at_once` skips the rest of the process's exit."""
    for signum in signal_handlers.stops | signal_handlers.warnings:
        signal.signal(signum, signal.SIG_DFL if signum == -code else signal.SIG_IGN)
    wake_up.uninstall()
    # Ranks that all raise the same error get to finish their exits under torch's launchers.
    is_victim = rank.would_be_dead and (code < 0 or rank.has_lost_contact)
    if is_victim and not at_once and rank.origin != "fork":
        last_collection.skip()
    if code < 0:
        _die_by_signal(-code, at_once, rank.origin in ("fork", "attached"))
    if at_once:
        os._exit(code)


def _die_by_signal(signum: int, at_once: bool, forked: bool) -> None:
    """Give the exit status of a process that the signal killed, after a normal interpreter exit."""
    import resource

    if signum == signal.SIGQUIT:  # a core of a process that has cleaned up shows nothing
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if at_once:
        signal.raise_signal(signum)
    if forked:  # multiprocessing's last call, after whatever wraps the process has finished
        vars(os)["_exit"] = lambda status: signal.raise_signal(signum)
    with suppress(ImportError, AttributeError):
        import ctypes

        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc["raise"], ctypes.c_void_p(signum), None)
        libc["__cxa_atexit"](libc.fflush, None, None)  # the last one registered runs first
