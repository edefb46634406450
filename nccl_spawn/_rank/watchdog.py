"""The thread that answers the supervisor while the main thread is blocked."""

import signal
import sys

from .._protocol import frames
from .._protocol.messages import (
    Abort,
    Aborted,
    Frame,
    Insist,
    Inspect,
    Proceed,
    Progress,
    Release,
    Stack,
    Watch,
)
from .._system.pristine import time
from . import communicators, lingering, sockets, wrapping
from .current import CurrentRank, warn
from .patches import signal_handlers

TICK = 0.1
_STORE_CUT_DELAY = 0.3
_ORPHAN_ABORT_AFTER = 1.0  # well inside the guardian's wait


def main_stack(rank: CurrentRank) -> tuple[Frame, ...]:
    return frames.stack_of(sys._current_frames().get(rank.main_thread))


def progress(rank: CurrentRank, waiting: bool = False, busy: bool = False) -> Progress:
    counts = communicators.counts()
    left = rank.ended or rank.destroying or (bool(rank.last_counts) and not counts)
    if counts and not rank.destroying:
        rank.last_counts = counts
    where = frames.where(main_stack(rank))
    return Progress(rank.last_counts, left, rank.pending.counts_when_raised, waiting, busy, where)


def abort(rank: CurrentRank | None, gloo_only: bool = False) -> None:
    """Free whatever waits for a peer."""
    groups = communicators.groups()
    targets = [] if gloo_only else communicators.abortable(groups)
    nccl = "nccl" in map(communicators.kind, targets)
    # Before the abort, so that the main thread knows before it can use a wrong value.
    communicators.aborted |= bool(groups)
    if nccl and rank:
        rank.pending.on_abort()
        signal_handlers.nudge(rank)
    communicators.abort(targets)
    sockets.cut_gloo()
    if nccl:
        warn("aborted its NCCL communicators; tensors on the GPU may now hold wrong values")


class Watchdog:
    """It never waits to send: only it would notice that the supervisor has died meanwhile."""

    def __init__(self, rank: CurrentRank) -> None:
        self._rank = rank
        self._blocked_since: float | None = None
        self._abort_time: float | None = None
        self._abort_reported = False
        self._next_tick = 0.0
        self._named: set[object] = set()
        self._idleness = lingering.Idleness()

    def run(self) -> None:
        rank, connection = self._rank, self._rank.connection
        while not connection.orphaned:
            for message in connection.wait(TICK) if rank.stopping else connection.wait():
                self._obey(message)
            if connection.detached:  # no order can come any more
                rank.released.set()
                rank.stopping |= rank.pending.has_stopped
            if rank.stopping and time.monotonic() >= self._next_tick:
                self._tick()
        self._become_orphan()
        while True:
            time.sleep(TICK)
            self._tick()

    def _obey(self, message: object) -> None:
        rank = self._rank
        if isinstance(message, Watch):
            rank.stopping = True
        elif isinstance(message, Insist):
            rank.pending.insist()
        elif isinstance(message, Proceed):
            rank.may_raise = True
        elif isinstance(message, Release):
            rank.released.set()
        elif isinstance(message, Inspect):
            with rank.torch_lock:
                rank.send(Stack(main_stack(rank), progress(rank).counts), wait=False)
        elif isinstance(message, Abort):
            rank.stopping = True
            with rank.torch_lock:
                self._abort(message.gloo_only)

    def _abort(self, gloo_only: bool = False) -> None:
        self._abort_time = time.monotonic()
        self._abort_reported = gloo_only
        abort(self._rank, gloo_only)

    def _become_orphan(self) -> None:
        rank = self._rank
        rank.released.set()
        if not rank.stopping and not rank.ended:
            signal.pthread_kill(rank.main_thread, signal.SIGTERM)
        rank.stopping = True

    def _tick(self) -> None:
        rank, now = self._rank, time.monotonic()
        self._next_tick = now + TICK / 2
        with rank.torch_lock:
            waiting = rank.draining or not rank.answered
            self._blocked_since = (self._blocked_since or now) if waiting else None
            busy = communicators.has_nccl(communicators.groups()) and communicators.gpu_busy(0.02)
            report = progress(rank, waiting, busy)
            if rank.exiting and (awaited := self._look_at_exit()):
                report = report._replace(where=f"exit, behind {awaited}")
            rank.send(report, wait=False)
            self._name_awaited_child()
            if self._abort_time is not None:
                self._follow_abort(now - self._abort_time)
            elif (
                rank.connection.orphaned
                and now - (self._blocked_since or now) > _ORPHAN_ABORT_AFTER
            ):
                self._abort()
            due = rank.pending.is_due
            if rank.answered and (due or report.counts or sockets.store_ports):
                signal_handlers.nudge(rank)

    def _name_awaited_child(self) -> None:
        awaits = wrapping.behind_an_exception(sys._current_frames().get(self._rank.main_thread))
        if awaits and awaits.pids not in self._named and self._rank.send(awaits, wait=False):
            self._named.add(awaits.pids)

    def _look_at_exit(self) -> str | None:
        """End a wait for threads that only wait themselves. Else say what works."""
        rank = self._rank
        if not rank.pending.joins_threads:
            return lingering.working_child()
        longest_timer = None if rank.would_be_dead else rank.spec.shutdown_timeout / 3
        threads = lingering.look_at_threads(longest_timer)
        if self._idleness.has_lasted(threads, time.monotonic()):
            rank.pending.on_idle_threads()
            signal_handlers.nudge(rank)
        return threads.working

    def _follow_abort(self, elapsed: float) -> None:
        if not self._abort_reported and communicators.join_aborts(0):
            self._abort_reported = self._rank.send(Aborted(), wait=False)
        # Last, because torch logs a C++ stack for each store call that fails.
        blocked = time.monotonic() - (self._blocked_since or float("inf"))
        if min(elapsed, blocked) > _STORE_CUT_DELAY and not self._rank.destroying:
            sockets.cut_stores()
