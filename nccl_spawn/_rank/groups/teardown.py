"""Ends process groups without hanging: inside destroy_process_group, at exit and on request."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from types import FrameType
from typing import Any

from ..._protocol import frames
from ..._protocol.messages import Aborted, Left, Teardown, WantsAbort
from ..._system.pristine import thread, time
from ..._system.threads import unlisted
from .. import current, failures
from ..current import TICK, CurrentRank, warn
from ..saves.threads import wait_for_saves
from ..stop import freeing
from ..stop.marking import DRAIN
from ..waits import ledger, queued
from . import communicators, gpu_work, sockets

_ABORT_WAIT = 2.0
# A destroy that the script did not ask for must not end its stores: a FileStore deletes its file.
_kept_stores: list[Any] = []
_kept_backends: list[Any] = []


def destroy(group: Any, original: Callable[[], None]) -> None:
    """Stands in for destroy_process_group. A group of None means all of them."""
    rank, whole = current.rank, group is None
    if rank is None or rank.destroying or not communicators.is_live(group):
        original()
        return
    error = sys.exc_info()[1]
    failing = failures.is_failure(error) and not rank.pending.is_ours(error)
    if failing and error is not None:
        rank.pending.before_destroy(error)
    with _destroying(rank, whole, failing):
        # Draining waits for the whole GPU, so also for groups that stay in use.
        if whole or failing or rank.stopping or rank.pending.has_stopped:
            _drain(rank)
        if whole:
            gpu_work.free_graphs()
        if rank.stopping or rank.pending.has_had_signal:
            _keep_ddps_backends(communicators.groups() if whole else [group])
        _close(communicators.groups() if whole else [group], original)
        if error is not None:
            rank.pending.after_destroy(error, rank.stopping)
    if thread.get_ident() == rank.main_thread:
        rank.pending.deliver()


def _keep_ddps_backends(groups: list[Any]) -> None:
    """Else the model ends them, holding the GIL, which an interrupted Gloo operation needs."""
    keys = {book.key for book in ledger.books() if book.is_ddps and not book.is_nccl}
    keyed = (each for group in groups for each in communicators.keys(group).items())
    _kept_backends.extend(backend for key, backend in keyed if key in keys)


@contextmanager
def _destroying(rank: CurrentRank, whole: bool, failing: bool = False) -> Iterator[None]:
    shields = thread.get_ident() == rank.main_thread and not rank.pending.shielded
    if shields:
        rank.pending.shielded = True
    wait_for_saves(rank, failing)
    if whole:
        rank.destroying = True
        _take_leave(rank)
    rank.send(Teardown(True))
    try:
        yield
    finally:
        rank.send(Teardown(False))
        rank.destroying = False
        if shields:
            rank.pending.shielded = False


def _take_leave(rank: CurrentRank) -> None:
    with suppress(Exception):  # without it, the supervisor knows less of who left whom
        if communicators.is_live(None):
            rank.has_used_nccl |= communicators.has_nccl(communicators.groups())
            rank.send(Left(queued.last_words(rank), time.monotonic()))


def _drain(rank: CurrentRank) -> None:
    """Wait for queued work here. Inside torch's destroy, the wait would also block an abort."""
    if not communicators.live_nccl():
        return
    rank.draining_since = time.monotonic()
    while gpu_work.is_busy(TICK) and communicators.live_nccl():
        pass
    rank.draining_since = None
    rank.marks.catch_up()  # the work may have ended only because a neighbour has aborted


def join_threads(seconds: float) -> bool:
    """Return whether none of our threads is inside torch any more.

    An abort may take `seconds` to end its kernels. After that it has only a moment: it may be
    waiting for a CUDA graph that native code holds.
    """
    deadline = time.monotonic() + seconds
    while not communicators.join_aborts(0.005) and time.monotonic() < deadline:
        if not gpu_work.is_busy(TICK):
            break
    has_ended = communicators.join_aborts(min(_ABORT_WAIT, deadline - time.monotonic()))
    return has_ended and gpu_work.join(deadline - time.monotonic())


def await_error_report() -> bool:
    """Return whether the interpreter may exit.

    To report a network error, torch imports modules on a thread of its own. If the interpreter
    exits meanwhile, the process crashes.
    """
    deadline = time.monotonic() + _ABORT_WAIT
    while communicators.spoiled and any(map(_is_importing, sys._current_frames().values())):
        if time.monotonic() > deadline:
            return False
        time.sleep(0.02)
    return True


def _is_importing(top: FrameType) -> bool:
    # The import need not be outermost: torch 2.11 reaches it through the package's __getattr__.
    return any(frame.file.startswith("<frozen importlib") for frame in frames.stack_of(top))


def _close(groups: list[Any], original: Callable[[], None]) -> None:
    # The backends are dropped last, when this returns, because they release the GIL to end their
    # threads. An older torch's group keeps it, and deadlocks with a Gloo thread freeing a tensor.
    backends = communicators.backends(groups)
    aborted = any(map(communicators.was_aborted, backends))
    communicators.remove_abort_hooks(backends)
    communicators.end_what_destroy_leaves(groups)
    groups.clear()  # so that destroy drops the last reference to each, as it does without us
    rank = current.rank
    with communicators.being_destroyed(backends):
        if not communicators.join_aborts(0):
            join_threads(rank.spec.shutdown_timeout if rank else 5)
        with communicators.without_shutdown() if aborted else nullcontext():
            original()


def _destroy_all() -> None:
    c10d = sys.modules.get(communicators.C10D)
    if c10d is not None and c10d.is_initialized():
        try:
            _close(communicators.groups(), c10d.destroy_process_group)
        except Exception as error:
            warn(f"could not shut down the process groups: {error}")


def at_exit(rank: CurrentRank, failing: bool) -> None:
    """The supervisor bounds this: a peer may keep us waiting here while it does honest work."""
    _take_leave(rank)
    rank.destroying = True
    rank.send(Teardown(True, final=True))
    _drain(rank)
    if failing or rank.stopping:
        sockets.cut_gloo()
    _kept_stores.extend(communicators.stores())
    if communicators.has_nccl(communicators.groups()):
        gpu_work.free_graphs(all_of_them=True)  # one may hold a send, which is not counted
    _destroy_all()
    if communicators.C10D in sys.modules:
        _await_gloos_threads(rank.spec.shutdown_timeout / 2)
    if rank.marks.carried_out and communicators.join_aborts(0):
        rank.send(Aborted())


def _await_gloos_threads(seconds: float) -> None:
    """Those of a group that is still held, as by DDP, live on. One takes the GIL to drop the
    tensors of its last operation, which in an exiting interpreter aborts the process."""
    deadline, at_rest = time.monotonic() + seconds, 0
    while at_rest < 2 and time.monotonic() < deadline:  # one that waits for the GIL sleeps too
        at_rest += 1
        with suppress(OSError, IndexError):  # a thread may end meanwhile
            at_rest *= sockets.gloo_ticks(with_main=False) is not None
        time.sleep(0.0005)


def before_own_abort(owner: Any) -> None:
    """The script is about to abort this group or backend, whose kernels would still send."""
    rank, own = current.rank, communicators.backends([owner])
    if rank is None or set(map(id, own)).isdisjoint(map(id, communicators.live_nccl())):
        return
    deadline = time.monotonic() + rank.spec.shutdown_timeout
    rank.pending.wants_abort = not rank.stopping
    try:
        if _may_have_work(own, rank.spec.abort_after + DRAIN):
            _abort_in_whole_job(rank, deadline)
            join_threads(deadline - time.monotonic())
    finally:
        rank.pending.wants_abort = False


def _may_have_work(backends: list[Any], patience: float) -> bool:
    """Where torch does not say whose work keeps the GPU busy, it may be theirs."""
    deadline = time.monotonic() + patience
    while not queued.have_no_work(backends) and gpu_work.is_busy(TICK):
        if time.monotonic() >= deadline:
            return True
    return False


def before_torchs_abort(backend: Any) -> None:
    """On torch's watchdog, which our abort of that backend joins.

    Wait until the job knows, and our other aborts are under way: torch's would wait for their
    kernels, holding a lock that they need.
    """
    rank = current.rank
    if rank is None or not communicators.live_nccl() or not gpu_work.is_stuck(DRAIN):
        return
    deadline, before = time.monotonic() + _ABORT_WAIT, rank.marks.carried_out
    rank.pending.wants_abort = not rank.stopping
    rank.send(WantsAbort("failed"), wait=False)
    communicators.give_up(backend)
    while time.monotonic() < deadline and not (
        rank.marks.carried_out > before and communicators.are_all_given_up()
    ):
        time.sleep(0.005)
    rank.marks.spoil()
    rank.pending.wants_abort = False
    rank.nudge()


def _abort_in_whole_job(rank: CurrentRank | None, deadline: float) -> None:
    freeing.ask_for_abort(rank)
    while communicators.live_nccl() and time.monotonic() < deadline:
        time.sleep(0.005)
    if rank:
        rank.draining_since = None
        if not rank.stopping:
            rank.pending.forget_abort()


def shutdown(seconds: float) -> None:
    """End every communicator, within about `seconds`."""
    if communicators.C10D not in sys.modules:
        return
    deadline = time.monotonic() + seconds
    rank = current.rank
    error = sys.exc_info()[1]
    if rank and error and failures.is_failure(error) and not rank.pending.is_ours(error):
        rank.pending.before_destroy(error)
    with _destroying(rank, whole=True) if rank else nullcontext():
        forgotten = communicators.forgotten_groups()
        nccl = communicators.live_nccl(communicators.groups() + forgotten)
        if nccl and gpu_work.is_busy(seconds / 2):
            _abort_in_whole_job(rank, deadline)
        gpu_work.free_graphs()
        communicators.end_what_destroy_leaves(set(forgotten) - set(communicators.groups()))
        closed = unlisted(_destroy_all)
        closed.wait((deadline - time.monotonic()) * 0.9)
        sockets.cut_gloo()
        closed.wait(deadline - time.monotonic())
        if not closed.is_set or not join_threads(deadline - time.monotonic()):
            warn(f"a communicator has not shut down after {seconds:g} s; going on without it")
