"""The thread that answers the supervisor while the main thread is blocked."""

import signal
from contextlib import suppress

from .._protocol import frames
from .._protocol.abort_mark import Mark
from .._protocol.groups import of_backend
from .._protocol.messages import (
    Abort,
    Aborted,
    Cut,
    Insist,
    Inspect,
    Look,
    Proceed,
    Progress,
    Release,
    Watch,
    Why,
)
from .._system.pristine import time
from . import (
    blocking,
    communicators,
    computing,
    freeing,
    gpu_work,
    group_use,
    lingering,
    pulse,
    queued,
    sockets,
    wrapping,
)
from .current import CurrentRank
from .patches import dead_streams, signal_handlers

TICK = 0.1
_STORE_CUT_DELAY = 0.3
_LONG_WAIT = 0.5
_ORPHAN_ABORT_AFTER = 1.0  # well inside the guardian's wait
_ORPHAN_WARNING = 0.5  # for the other orphans to read the mark


def progress(rank: CurrentRank, waiting: bool = False, busy: bool = False) -> Progress:
    counts = communicators.counts()
    left = rank.ended or rank.destroying or (bool(rank.last_counts) and not counts)
    if counts and not rank.destroying:
        rank.last_counts = counts
    where = frames.where(frames.stack_of(blocking.main_frame(rank)))
    facts = rank.last_counts, left, rank.pending.counts_when_raised, waiting, busy, where
    if not rank.stopping:
        return Progress(*facts)
    report = Progress(*facts, *group_use.look(rank.main_thread), rank.pending.is_saving())
    return report._replace(exiting=rank.exiting and bool(counts) and not rank.destroying)


class Watchdog:
    """It never waits to send: only it would notice that the supervisor has died meanwhile."""

    def __init__(self, rank: CurrentRank) -> None:
        self._rank = rank
        self._blocked_since: float | None = None
        self._strays_cut: tuple[float, Why] | None = None
        self._owes_aborted = False
        self._marked_at = 0.0
        self._next_tick = 0.0
        self._named: set[object] = set()
        self._idleness = lingering.Idleness()
        self._cpu = computing.CpuMeter()
        self._monitor = pulse.Monitor(rank)

    def run(self) -> None:
        rank, connection = self._rank, self._rank.connection
        while not connection.orphaned:
            in_round = rank.marks.read().announced > rank.marks.carried_out or self._owes_aborted
            is_alert = rank.stopping or in_round or rank.pending.is_due
            for message in connection.wait(TICK if is_alert else self._monitor.interval):
                self._obey(message)
            if connection.detached:  # no order can come any more
                rank.released.set()
                rank.stopping |= rank.pending.has_stopped
            self._follow_round()
            if rank.stopping and time.monotonic() >= self._next_tick:
                self._tick()
            elif not rank.stopping:
                self._monitor.beat()
        self._become_orphan()
        while True:
            time.sleep(TICK)
            self._follow_round()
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
            rank.send(self._monitor.stack(), wait=False)
        elif isinstance(message, Look):
            rank.send(self._monitor.seen(), wait=False)
        elif isinstance(message, Abort):
            with rank.torch_lock:
                self._abort(message.why)
        elif isinstance(message, Cut):
            with rank.torch_lock:
                self._cut(message)

    def _abort(self, why: Why) -> None:
        freeing.carry_out_round(self._rank, why)
        self._owes_aborted = True
        self._nudge_if_exposed()

    def _cut(self, order: Cut) -> None:
        freeing.cut(order)
        if order.strays:
            self._strays_cut = time.monotonic(), order.why

    def _follow_round(self) -> None:
        """An Announce only wakes us: the mark says which round it is."""
        rank = self._rank
        number = rank.marks.read().announced
        if number > rank.marks.answered and not gpu_work.is_capturing():
            with rank.torch_lock:
                self._marked_at = time.monotonic()
                self._nudge_if_exposed()
                rank.marks.answer(number)
        if self._owes_aborted and communicators.join_aborts(0):
            self._owes_aborted = not rank.send(Aborted(), wait=False)
        if number and rank.pending.is_due and not rank.stopping:
            signal_handlers.nudge(rank)

    def _nudge_if_exposed(self) -> None:
        if communicators.has_nccl(communicators.groups()):
            signal_handlers.nudge(self._rank)

    def _become_orphan(self) -> None:
        rank = self._rank
        rank.released.set()
        if not rank.stopping and not rank.ended:
            signal.pthread_kill(rank.main_thread, signal.SIGTERM)
        rank.stopping = True

    def _tick(self) -> None:
        rank, now = self._rank, time.monotonic()
        self._next_tick = now + TICK / 2
        dead_streams.discard_dead()
        with rank.torch_lock:
            waiting = rank.draining or not rank.answered
            self._blocked_since = (self._blocked_since or now) if waiting else None
            rank.marks.look_for_later_work()
            busy = communicators.has_nccl(communicators.groups()) and gpu_work.is_busy(0.02)
            report = progress(rank, waiting, busy)
            report = report._replace(works=self._works(report, now))
            if waiting:
                with suppress(Exception):  # the counts alone must then do
                    report = self._with_sighting(report, now)
            if rank.exiting and (awaited := self._look_at_exit()):
                report = report._replace(where=f"exit, behind {awaited}")
            rank.send(report, wait=False)
            self._name_awaited_child()
            if rank.connection.orphaned:
                self._free_orphan(report, now)
            self._cut_stores_if_due(now)
            # Even if the last is unanswered: Python misses a signal that lands just before a wait.
            if rank.pending.is_due or report.counts or sockets.store_ports:
                signal_handlers.nudge(rank)

    def _with_sighting(self, report: Progress, now: float) -> Progress:
        rank = self._rank
        if report.busy or of_backend("nccl", report.inside):
            return report._replace(sighting=queued.sight(rank, blocking.block_of(rank), {}))
        is_long = now > (self._blocked_since or now) + _LONG_WAIT
        # A deaf one is freed anyway, and may then come to its peers.
        listens = rank.pending.has_had_signal or rank.ended
        if is_long and report.counts and listens and not report.saving:
            return report._replace(rests_in=self._monitor.rest_in_gloo())
        return report

    def _works(self, report: Progress, now: float) -> bool:
        # A thread that waits for the GPU, or inside NCCL, spins.
        may_spin = report.busy or of_backend("nccl", report.inside)
        # With no group it may get no nudges, but then the signal that it has not taken tells.
        is_native = report.waiting or not (report.counts or self._rank.pending.has_had_signal)
        if is_native and report.interrupted is None and not may_spin:
            return self._cpu.has_advanced(now)
        self._cpu.forget()
        return report.busy and self._rank.pending.has_had_signal

    def _free_orphan(self, report: Progress, now: float) -> None:
        """With no supervisor, the ranks of a node go through a round of aborts by themselves."""
        rank, why = self._rank, Why("orphaned")
        mark, fd = rank.marks.read(), rank.connection.fds.step_counter
        is_blocked = now - (self._blocked_since or now) > _ORPHAN_ABORT_AFTER
        if mark.announced > rank.marks.carried_out:
            if rank.marks.answered == mark.announced and now > self._marked_at + _ORPHAN_WARNING:
                Mark(mark.announced, mark.announced).write(fd)
                self._abort(why)
        elif is_blocked and report.busy and communicators.live_nccl():
            if rank.connection.detached:
                freeing.ask_for_abort(rank)
            else:
                Mark(mark.announced + 1, mark.begun).write(fd)
        elif is_blocked and not report.busy and not report.saving and not self._strays_cut:
            groups = of_backend("gloo", report.counts) - report.used
            self._cut(Cut(groups, why, strays=not report.used))

    def _name_awaited_child(self) -> None:
        awaits = wrapping.behind_an_exception(blocking.main_frame(self._rank))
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

    def _cut_stores_if_due(self, now: float) -> None:
        """Last, because torch logs a C++ stack for each store call that fails."""
        if self._strays_cut and self._blocked_since and not self._rank.destroying:
            cut_at, why = self._strays_cut
            if now - max(cut_at, self._blocked_since) > _STORE_CUT_DELAY:
                freeing.cut_stores(why)
