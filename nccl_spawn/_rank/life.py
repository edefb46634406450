"""A rank's life around the user's code, whichever way it was launched."""

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from types import FrameType
from typing import NoReturn, TypeVar

from .._protocol import frames
from .._protocol.messages import Ended, Failure, Holding, RankFds, Ready, Spec
from .._system import collector, fork_mask, own_end
from .._system.pristine import thread, time
from .._system.signals import PASSED, STOPS
from .._system.threads import unlisted
from . import current, failures, hook
from .connection import Connection
from .current import CurrentRank, Origin
from .groups import communicators, gpu_work, sockets, teardown
from .patches import (
    child_kills,
    crash_dumps,
    dead_streams,
    excepthook,
    exit_path,
    gpu_reads,
    loop_watch,
    native_log,
    on_import,
    opened_files,
    process_title,
    return_watch,
    signal_handlers,
    unraisable_hook,
    wake_up,
    workers,
)
from .stop.marking import MarkReader
from .stop.pending import PendingException
from .watchdog import Watchdog

T = TypeVar("T")
_HELD_BEFORE_CUT = 1.0
# What Python sets in `sys` after an uncaught exception.
_LAST_ERROR = ["last_type", "last_value", "last_traceback"]
_LAST_ERROR += ["last_exc"] * (sys.version_info >= (3, 12))


def begin(spec: Spec, fds: RankFds, origin: Origin) -> CurrentRank:
    """Make this process a rank. It must carry the marker, and lead a session if we launched it."""
    connection = Connection(fds, spec.supervisor)
    send = connection.channel.send
    # The guardian sweeps only once. If that may have been before we were marked, we must go.
    if connection.is_abandoned() or not send(Ready(thread.get_ident())):
        os._exit(1)
    os.environ.update(spec.environment)
    pending = PendingException(send, _before_system_exit, return_watch.install)
    marks = MarkReader(connection, pending, _before_abort)
    rank = current.rank = CurrentRank(spec, connection, pending, marks, origin)
    crash_dumps.install(connection.fds.dump, keep_others=origin == "attached")
    wake_up.install(rank)
    signal_handlers.install(rank)
    unraisable_hook.install()
    dead_streams.install()
    on_import.install()
    workers.install_for_forks()
    if origin != "attached":  # its launcher may know it by its command line
        process_title.install(spec)
    fork_mask.install()  # last, so that it encloses the fork hooks of what we have imported
    watchdog = Watchdog(rank, partial(native_log.install, rank))
    rank.end_watchdog = watchdog.end
    try:
        unlisted(watchdog.run)
    except RuntimeError:
        problem = "exit code 1: it could not start a thread. Raise `ulimit -u` or the pid limit"
        rank.send(Ended(Failure(time.monotonic(), 1, problem)))
        os._exit(1)
    if origin != "attached":
        signal.pthread_sigmask(signal.SIG_UNBLOCK, (*STOPS, *PASSED))
    return rank


def _after_fork() -> None:
    rank, current.rank = current.rank, None
    if rank is None:
        return
    own_end.failed = False
    wake_up.uninstall()
    signal_handlers.uninstall()
    loop_watch.uninstall()
    communicators.forget()
    gpu_work.forget()
    collector.delay(False)
    crash_dumps.uninstall()
    rank.connection.close()
    if rank.origin != "attached":
        process_title.mark_as_child(rank.spec)
    hook.install()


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
            loop_watch.uninstall()
    except BaseException as error:
        if current.rank is not rank:
            raise  # in a child that the user's code forked
        code = _report(rank, error, pickle) if rank.exit_code is None else rank.exit_code
    # Outside the handler, so that the frames are released and their files closed.
    _leave(rank, code)


def fail_now(rank: CurrentRank, error: BaseException) -> None:
    """Have the peers stopped, although this error has been caught. It must be raised again."""
    rank.exit_code = _report(rank, error, None)
    rank.pending.on_end(failed=True)


def finish(rank: CurrentRank, result: bytes | None = None) -> NoReturn:
    """End a rank whose code has returned."""
    if current.rank is not rank:
        sys.exit()
    rank.ended = True
    rank.send(Ended(result=result))
    _leave(rank, 0)


def end_attached(rank: CurrentRank, error: BaseException | None) -> None:
    """Python has printed the error, and will exit with its own status unless a signal is due."""
    loop_watch.uninstall()
    code = _report(rank, error or SystemExit(), None)
    is_pythons = code >= 0 or isinstance(error, KeyboardInterrupt)
    # Its launcher must not take work that should_stop() has cut short for finished.
    signum = rank.pending.signum or (signal.SIGTERM if rank.is_cut_short else None)
    signum = signum if rank.cooperates and code == 0 else None
    at_once = error is not None
    del error  # so that the frames are released and their files closed
    _finish_users_work(rank, code)
    at_once &= not _close(rank, code)
    status = -signum if signum else code if at_once or not is_pythons else 0
    exit_path.set_status(rank, status, at_once)


def _before_system_exit() -> None:
    """What runs from here on would not have run under torch's launchers."""
    child_kills.install()
    opened_files.install()
    if (rank := current.rank) and not rank.ended:
        loop_watch.install(rank.pending.is_being_handled, _end_resumed)


def _before_abort() -> None:
    opened_files.install()
    try:
        if current.rank:
            gpu_reads.install(current.rank)
    except Exception as error:  # the abort must go on, whatever the script has done to torch
        current.warn(f"cannot keep wrong values on the GPU from being read: {error!r}")


def _end_resumed(frame: FrameType) -> None:
    """End the rank where it stands, as the signal would have. Another exception would be caught."""
    if rank := current.rank:
        rank.pending.shielded = rank.ended = True
        rank.send(Ended(interrupted=True, resumed_at=frames.where(frames.stack_of(frame))))
        _close_and_exit(rank, -(rank.pending.signum or signal.SIGTERM), at_once=True)


def _report(
    rank: CurrentRank, error: BaseException, pickle: Callable[[BaseException], bytes | None] | None
) -> int:
    """Tell the supervisor how the code ended. Return the exit code, negative for a signal."""
    rank.ended = True
    if failures.exit_code(error) == 0:
        rank.send(Ended())
        return 0
    # From here on, a job that this rank started and never joined is to be stopped.
    own_end.failed = True
    # As asyncio's handler does, the user's may have answered Ctrl-C with Python's own exception.
    passed_on = (
        isinstance(error, KeyboardInterrupt) and rank.pending.handled_by_user == signal.SIGINT
    )
    if passed_on:
        rank.pending.on_signal(signal.SIGINT, cooperates=True)
    stopped = rank.pending.has_stopped
    failures.drop_our_frames(error)
    rank.has_lost_contact = failures.has_lost_contact(error)
    is_echo = stopped and failures.is_from_backend(error) and failures.is_communication(error)
    if passed_on or is_echo or rank.pending.is_ours(error):
        was_stuck = communicators.spoiled or rank.has_lost_contact
        handled = failures.stuck_behind(error) if was_stuck else None
        rank.send(Ended(interrupted=True, handled=handled))
        return -(rank.pending.signum or signal.SIGTERM)
    if isinstance(error, KeyboardInterrupt):
        failure = failures.describe(error)
        rank.send(Ended(failure._replace(exit_code=-signal.SIGINT, traceback=""), stopped))
        return -signal.SIGINT
    if rank.origin == "script" and not isinstance(error, SystemExit):
        facts = type(error), error, error.__traceback__, error
        vars(sys).update(zip(_LAST_ERROR, facts, strict=False))
    failure = failures.describe(error)._replace(pickled=pickle and pickle(error))
    if stopped and not isinstance(error, SystemExit):  # its own error, if in an echo's clean-up
        failure = failure._replace(communication=False)
    failure = failure._replace(at=rank.pending.first_seen(error) or failure.at)
    delivered = rank.send(Ended(failure)) and not rank.connection.is_abandoned()
    if rank.origin == "attached":
        return failure.exit_code
    with suppress(Exception):  # standard error may be closed
        if isinstance(error, SystemExit):
            if not isinstance(error.code, int):
                print(error.code, file=sys.stderr)
        elif not delivered:
            sys.excepthook(type(error), error, error.__traceback__)
        elif rank.origin == "script":
            excepthook.call(rank, error)
    return failure.exit_code


def _leave(rank: CurrentRank, code: int) -> NoReturn:
    _finish_users_work(rank, code)
    _close_and_exit(rank, code)


def _finish_users_work(rank: CurrentRank, code: int) -> None:
    rank.pending.on_end(failed=code != 0)
    exit_path.finish_users_work(rank, failed=code != 0)
    for name in _LAST_ERROR:  # they hold frames, and so groups and open files
        vars(sys).pop(name, None)


def _close_and_exit(rank: CurrentRank, code: int, at_once: bool = False) -> NoReturn:
    is_settled = _close(rank, code, at_once)
    exit_path.set_status(rank, code, at_once or not is_settled)
    sys.exit(code if code >= 0 else 128 - code)


def _close(rank: CurrentRank, code: int, at_once: bool = False) -> bool:
    """Return whether the interpreter may exit."""
    current.flush_streams()
    if not at_once:
        opened_files.drop_backups()
    teardown.at_exit(rank, failing=code != 0)
    nccl, store = rank.has_used_nccl, rank.hosts_store and rank.spec.keep_store
    if (nccl or store) and rank.send(Holding(nccl, store)):
        if not rank.released.wait(_HELD_BEFORE_CUT):
            sockets.cut_gloo()  # a peer that waits for us must fail, as it would had we exited
        rank.released.wait()
    if rank.leaves_children:  # they are signalled again for each thread that outlives this one
        rank.end_watchdog()
    rank.torch_lock.acquire()
    return teardown.join_threads(rank.spec.shutdown_timeout) and teardown.await_error_report()
