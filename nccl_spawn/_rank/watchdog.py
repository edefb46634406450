"""The thread that answers the supervisor while the main thread is blocked."""

import signal
from collections.abc import Callable

from .._protocol.messages import (
    Abort,
    Aborted,
    Cut,
    Debugging,
    Inspect,
    Late,
    Level,
    Look,
    Outlived,
    Progress,
    Release,
    Seated,
    Spec,
    Watch,
    Whole,
)
from .._system import collector, dead_pipes, process
from .._system.pristine import thread, time
from .current import TICK, CurrentRank, warn
from .groups import communicators, gpu_work, sockets
from .saves import in_progress
from .stop import freeing, lingering
from .stop.orphan import Orphan
from .waits import blocking, progress, pulse


class Watchdog:
    """It never waits to send: only it would notice that the supervisor has died meanwhile."""

    def __init__(self, rank: CurrentRank, on_stop: Callable[[], None]) -> None:
        self._rank, self._on_stop = rank, on_stop
        self._owes_aborted = self._is_in_round = False
        self._next_tick = 0.0
        self._monitor = pulse.Monitor(rank)
        self._reporter: progress.Reporter | None = None
        self._idle_threads = lingering.IdleThreads()
        self._orphan: Orphan | None = None
        self._thread, self._is_to_end = 0, False

    def run(self) -> None:
        rank, connection = self._rank, self._rank.connection
        self._thread = thread.get_native_id()
        while not (connection.orphaned or self._is_to_end):
            is_alert = rank.stopping or self._is_in_round or rank.pending.is_due or self._reporter
            messages = connection.wait(TICK if is_alert else self._monitor.interval)
            has_run = rank.answered if rank.stopping else not (messages or self._monitor.is_still)
            collector.delay(gpu_work.has_cuda())
            for message in messages:
                self._obey(message)
            if connection.detached:  # no order can come any more
                rank.released.set()
                rank.stopping |= rank.pending.has_stopped
            self._follow_round()
            if not rank.stopping:
                self._monitor.beat()
            if rank.stopping or rank.draining_since or self._reporter:
                self._tick()
            if has_run:
                collector.delay(False)
        collector.delay(gpu_work.has_cuda())
        while not self._is_to_end:
            self._orphan = self._orphan or Orphan(rank)
            time.sleep(TICK)
            self._follow_round()
            self._tick()

    def end(self) -> None:
        """Return when the kernel has no such thread any more."""
        self._is_to_end, deadline = True, time.monotonic() + self._rank.spec.shutdown_timeout
        while process.stat(self._thread) and time.monotonic() < deadline:
            time.sleep(0.005)

    def _obey(self, message: object) -> None:
        rank = self._rank
        if isinstance(message, Watch):
            rank.tell_place(blocking.main_frame(rank), self._monitor.is_blocked)
            rank.stopping = True
            self._on_stop()
        elif isinstance(message, Outlived):
            self._outlive(message)
        elif isinstance(message, Late):
            call = in_progress.on_main_thread(blocking.main_frame(rank))
            if call and call.optimizer is None and rank.pending.is_due:
                warn("the grace is nearly over, so its save is interrupted, and is not whole")
            rank.pending.is_late = True
        elif isinstance(message, Whole):
            rank.spec = rank.spec._replace(is_whole=True)
        elif isinstance(message, Seated):
            self._move(message.spec)
        elif isinstance(message, Debugging):
            rank.has_reply = True
        elif isinstance(message, Level):
            rank.level = message
        elif isinstance(message, Release):
            rank.released.set()
        elif isinstance(message, Inspect):
            rank.send(self._monitor.stack(), wait=False)
        elif isinstance(message, Look):
            rank.send(self._monitor.seen(), wait=False)
        elif isinstance(message, Abort):
            with rank.torch_lock:
                freeing.carry_out_round(rank, message.why)
            self._owes_aborted = True
        elif isinstance(message, Cut):
            with rank.torch_lock:
                freeing.cut(message)

    def _outlive(self, news: Outlived) -> None:
        rank = self._rank
        if news.ends_the_stop:
            rank.stopping, rank.level, self._reporter = False, Level(), None
            rank.send(Progress(), wait=False)
        if signum := rank.pending.on_outlived(news):
            signal.pthread_kill(rank.main_thread, signum)

    def _move(self, spec: Spec | None) -> None:
        """To the world of its next default group, which knows nothing of the last one's end."""
        rank = self._rank
        if spec:
            rank.connection.take_step_counter()
            rank.marks.begin_anew()
            self._outlive(Outlived(float("inf"), ends_the_stop=True))
            rank.spec, self._monitor = spec, pulse.Monitor(rank)
        rank.has_reply = True

    def _follow_round(self) -> None:
        """An Announce only wakes us: the mark says which round it is."""
        rank = self._rank
        number = rank.marks.read().announced
        if number > rank.marks.answered and not gpu_work.is_capturing():
            with rank.torch_lock:
                if communicators.has_nccl(communicators.groups()):
                    rank.nudge()
                rank.marks.answer(number)
        if self._owes_aborted and communicators.join_aborts(0):
            self._owes_aborted = not rank.send(Aborted(), wait=False)
        self._is_in_round = number > rank.marks.carried_out or self._owes_aborted
        if number and rank.pending.is_due and not rank.stopping:
            rank.nudge()

    def _tick(self) -> None:
        rank, now = self._rank, time.monotonic()
        if now < self._next_tick:
            return
        self._next_tick = now + TICK / 2
        reporter = self._reporter or progress.Reporter(rank, self._monitor.blocked_for())
        # A destroy that has ended is told once more.
        self._reporter = reporter if rank.stopping or rank.draining_since else None
        with rank.torch_lock:
            rank.marks.look_for_later_work()
            report = reporter.report()
            awaited = self._look_at_threads(now) if rank.pending.joins_threads else None
            if rank.ended and not report.where:
                awaited = awaited or lingering.awaited_child()
            if awaited:
                report = report._replace(where=f"exit, behind {awaited}")
            rank.send(report, wait=False)
            if self._orphan:
                self._orphan.act(report)
            if not rank.stopping:
                return
            dead_pipes.discard()
            # Even if the last is unanswered: Python misses a signal that lands just before a wait.
            if rank.pending.is_due or communicators.is_live(None) or sockets.store_ports:
                rank.nudge()

    def _look_at_threads(self, now: float) -> str | None:
        """Name one that works. After a fatal signal, leave behind those that only wait."""
        working = lingering.working_thread()
        if self._rank.would_be_dead and self._idle_threads.have_lasted(not working, now):
            self._rank.pending.on_idle_threads()
            self._rank.nudge()
        return working
