"""A rank's life around the user's code, whichever way it was launched."""

import atexit
import faulthandler
import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from .._protocol.channel import Channel
from .._protocol.messages import Ended, Failure, Holding, Ready, Spec
from .._protocol.step_counter import Board
from .._system.signals import DUMP, PASSED, STOPS, background
from .._system.titles import set_title
from . import communicators, failures, sockets, teardown
from . import current as state
from .current import Rank
from .patches import on_import as hooks
from .patches import signal_handlers as interrupts
from .watchdog import Watchdog

T = TypeVar("T")
_HELD_BEFORE_CUT = 1.0


def begin(spec: Spec, channel: Channel, board_fd: int, dump_fd: int, forked: bool) -> Rank:
    """Make this process a rank. It must already lead a session and carry the marker."""
    # The guardian sweeps only once. If that may have been before we were marked, we must go.
    if not spec.supervisor.stat() or not channel.send(Ready(threading.get_ident())):
        os._exit(1)
    os.environ.update(spec.environment)
    rank = state.current = Rank(spec, channel, Board(board_fd), forked)
    os.set_inheritable(dump_fd, False)
    faulthandler.enable(dump_fd)
    signal.signal(DUMP, signal.SIG_IGN)  # faulthandler restores this at exit; the default kills
    faulthandler.register(DUMP, dump_fd)
    interrupts.install(rank)
    hooks.install()
    set_title(f"rank {spec.rank}", spec.command)
    try:
        background("watchdog", Watchdog(rank).run)
    except RuntimeError:
        problem = "exit code 1: it could not start a thread. Raise `ulimit -u` or the pid limit"
        rank.send(Ended(Failure(time.monotonic(), 1, problem)))
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*STOPS, *PASSED))
    return rank


def _after_fork() -> None:
    rank, state.current = state.current, None
    if rank is None:
        return
    interrupts.uninstall()
    communicators.forget()
    faulthandler.unregister(DUMP)
    faulthandler.enable(2)
    rank.channel.close()
    os.close(rank.wakeup_fd)
    set_title(f"child of rank {rank.spec.rank}", rank.spec.command)


os.register_at_fork(after_in_child=_after_fork)


def guard(
    rank: Rank, work: Callable[[], T], pickle: Callable[[BaseException], bytes | None] | None = None
) -> T:
    """Run the user's code. If it raises or is interrupted, end the rank."""
    try:
        try:
            rank.shielded = False
            interrupts.deliver(rank)
            return work()
        finally:
            rank.shielded = True
    except BaseException as error:
        if state.current is not rank:
            raise  # in a child that the user's code forked
        code = _report(rank, error, pickle)
    # Outside the handler, so that the frames are released and their files closed.
    _leave(rank, code)


def finish(rank: Rank, result: bytes | None = None) -> NoReturn:
    """End a rank whose code has returned."""
    if state.current is not rank:
        sys.exit()
    rank.ended = True
    rank.send(Ended(result=result))
    _leave(rank, 0)


def _report(
    rank: Rank, error: BaseException, pickle: Callable[[BaseException], bytes | None] | None
) -> int:
    """Tell the supervisor how the code ended. Return the exit code, negative for a signal."""
    rank.ended = True
    if failures.exit_code(error) == 0:
        rank.send(Ended())
        return 0
    # From here on, a job that this rank started and never joined is to be stopped.
    sys.last_value = RuntimeError("the rank failed")
    stopped = rank.signum is not None or rank.raised is not None
    if interrupts.is_ours(rank, error) or (stopped and failures.is_communication(error)):
        rank.send(Ended(interrupted=True))
        return -(rank.signum or signal.SIGTERM)
    if isinstance(error, KeyboardInterrupt):
        failure = failures.describe(error)
        rank.send(Ended(failure._replace(exit_code=-signal.SIGINT, traceback=""), stopped))
        return -signal.SIGINT
    failure = failures.describe(error)._replace(pickled=pickle and pickle(error))
    if rank.unwinding and rank.unwinding[0] in map(id, failures.chain(error)):
        failure = failure._replace(at=rank.unwinding[1].at)
    delivered = rank.send(Ended(failure))
    with suppress(Exception):  # standard error may be closed
        if not isinstance(error, SystemExit):
            rank.reported = id(error) if delivered else None
            if rank.calls_excepthook or not delivered:
                sys.excepthook(type(error), error, error.__traceback__)
        elif not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
    return failure.exit_code


def _leave(rank: Rank, code: int) -> NoReturn:
    rank.interrupt_due = rank.exit_due = False
    _finish_users_work(rank)
    nccl = any(key.startswith("nccl") for key in {**rank.last_counts, **communicators.counts()})
    state.flush_streams()
    teardown.at_exit(rank, failing=code != 0)
    store = rank.hosts_store and rank.spec.keep_store
    if (nccl or store) and rank.send(Holding(nccl, store)):
        if not rank.released.wait(_HELD_BEFORE_CUT):
            sockets.cut_gloo()  # a peer that waits for us must fail, as it would had we exited
        rank.released.wait()
    rank.torch_lock.acquire()
    settled = communicators.join_threads(rank.spec.shutdown_timeout)
    for signum in STOPS:
        signal.signal(signum, signal.SIG_DFL if signum == -code else signal.SIG_IGN)
    signal.set_wakeup_fd(-1)
    if code < 0:
        _die_by_signal(-code, at_once=rank.forked or not settled)
    if rank.forked or not settled:
        os._exit(code)
    sys.exit(code if code >= 0 else 128 - code)


def _finish_users_work(rank: Rank) -> None:
    """Do now what the interpreter does first at exit, while the groups are still usable."""
    steps = [threading._shutdown, atexit._run_exitfuncs]  # type: ignore[attr-defined]
    if util := sys.modules.get("multiprocessing.util"):
        steps.append(util._exit_function)
    for step in steps:
        with suppress(KeyboardInterrupt, SystemExit):
            try:
                rank.shielded = False
                step()
            finally:
                rank.shielded = True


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
