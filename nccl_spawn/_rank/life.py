"""A rank's life around the user's code, whichever way it was launched."""

import os
import signal
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NoReturn, TypeVar

from .._protocol.messages import Ended, Failure, Holding, RankFds, Ready, Spec
from .._system.signals import PASSED, STOPS
from .._system.threads import background
from . import communicators, current, failures, sockets, teardown
from .connection import Connection
from .current import CurrentRank
from .patches import (
    crash_dumps,
    exit_path,
    on_import,
    process_title,
    signal_handlers,
    unraisable_hook,
)
from .pending import PendingException
from .watchdog import Watchdog

T = TypeVar("T")
_HELD_BEFORE_CUT = 1.0


def begin(spec: Spec, fds: RankFds, forked: bool) -> CurrentRank:
    """Make this process a rank. It must already lead a session and carry the marker."""
    connection = Connection(fds, spec.supervisor)
    send = connection.channel.send
    # The guardian sweeps only once. If that may have been before we were marked, we must go.
    if connection.is_abandoned() or not send(Ready(threading.get_ident())):
        os._exit(1)
    os.environ.update(spec.environment)
    rank = current.rank = CurrentRank(spec, connection, PendingException(send), forked)
    crash_dumps.install(connection.fds.dump)
    signal_handlers.install(rank)
    unraisable_hook.install()
    on_import.install()
    process_title.install(spec)
    try:
        background("watchdog", Watchdog(rank).run)
    except RuntimeError:
        problem = "exit code 1: it could not start a thread. Raise `ulimit -u` or the pid limit"
        rank.send(Ended(Failure(time.monotonic(), 1, problem)))
        os._exit(1)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, (*STOPS, *PASSED))
    return rank


def _after_fork() -> None:
    rank, current.rank = current.rank, None
    if rank is None:
        return
    signal_handlers.uninstall()
    communicators.forget()
    crash_dumps.uninstall()
    rank.connection.close()
    process_title.mark_as_child(rank.spec)


os.register_at_fork(after_in_child=_after_fork)


def run_users_code(
    rank: CurrentRank,
    work: Callable[[], T],
    pickle: Callable[[BaseException], bytes | None] | None = None,
) -> T:
    """If it raises or is interrupted, end the rank."""
    try:
        try:
            rank.pending.shielded = False
            rank.pending.deliver()
            return work()
        finally:
            rank.pending.shielded = True
    except BaseException as error:
        if current.rank is not rank:
            raise  # in a child that the user's code forked
        code = _report(rank, error, pickle)
    # Outside the handler, so that the frames are released and their files closed.
    _leave(rank, code)


def finish(rank: CurrentRank, result: bytes | None = None) -> NoReturn:
    """End a rank whose code has returned."""
    if current.rank is not rank:
        sys.exit()
    rank.ended = True
    rank.send(Ended(result=result))
    _leave(rank, 0)


def _report(
    rank: CurrentRank, error: BaseException, pickle: Callable[[BaseException], bytes | None] | None
) -> int:
    """Tell the supervisor how the code ended. Return the exit code, negative for a signal."""
    rank.ended = True
    if failures.exit_code(error) == 0:
        rank.send(Ended())
        return 0
    # From here on, a job that this rank started and never joined is to be stopped.
    sys.last_value = RuntimeError("the rank failed")
    stopped = rank.pending.has_stopped
    if rank.pending.is_ours(error) or (stopped and failures.is_communication(error)):
        rank.send(Ended(interrupted=True))
        return -(rank.pending.signum or signal.SIGTERM)
    if isinstance(error, KeyboardInterrupt):
        failure = failures.describe(error)
        rank.send(Ended(failure._replace(exit_code=-signal.SIGINT, traceback=""), stopped))
        return -signal.SIGINT
    failure = failures.describe(error)._replace(pickled=pickle and pickle(error))
    failure = failure._replace(at=rank.pending.first_seen(error) or failure.at)
    delivered = rank.send(Ended(failure)) and not rank.connection.is_abandoned()
    with suppress(Exception):  # standard error may be closed
        if not isinstance(error, SystemExit):
            rank.reported = id(error) if delivered else None
            if rank.calls_excepthook or not delivered:
                sys.excepthook(type(error), error, error.__traceback__)
        elif not isinstance(error.code, int):
            print(error.code, file=sys.stderr)
    return failure.exit_code


def _leave(rank: CurrentRank, code: int) -> NoReturn:
    rank.pending.on_end(failed=code != 0)
    exit_path.finish_users_work(rank.pending)
    nccl = any(key.backend == "nccl" for key in {**rank.last_counts, **communicators.counts()})
    current.flush_streams()
    teardown.at_exit(rank, failing=code != 0)
    store = rank.hosts_store and rank.spec.keep_store
    if (nccl or store) and rank.send(Holding(nccl, store)):
        if not rank.released.wait(_HELD_BEFORE_CUT):
            sockets.cut_gloo()  # a peer that waits for us must fail, as it would had we exited
        rank.released.wait()
    rank.torch_lock.acquire()
    settled = communicators.join_threads(rank.spec.shutdown_timeout)
    exit_path.leave(code, at_once=rank.forked or not settled)
