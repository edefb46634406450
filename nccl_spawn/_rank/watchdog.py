"""The thread that answers the supervisor while the main thread is blocked."""

import os
import signal
import sys
import time

from .._protocol import frames
from .._protocol.messages import Abort, Aborted, Frame, Inspect, Progress, Release, Stack, Watch
from .._system.process import Lifeline
from . import communicators, sockets
from .current import Rank, warn
from .patches import signal_handlers as interrupts

TICK = 0.1
_STORE_CUT_DELAY = 0.3
_ORPHAN_ABORT_AFTER = 1.0  # well inside the guardian's wait


def main_stack(rank: Rank) -> tuple[Frame, ...]:
    found = []
    frame = sys._current_frames().get(rank.main_thread)
    while frame:
        found.append(Frame(frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name))
        frame = frame.f_back
    return tuple(reversed(found))


def progress(rank: Rank, waiting: bool = False, busy: bool = False) -> Progress:
    counts = communicators.counts()
    left = rank.ended or rank.destroying or (bool(rank.last_counts) and not counts)
    if counts and not rank.destroying:
        rank.last_counts = counts
    where = frames.where(main_stack(rank))
    return Progress(rank.last_counts, left, rank.interrupted, waiting, busy, where)


def abort(rank: Rank | None, gloo_only: bool = False) -> None:
    """Free whatever waits for a peer."""
    groups = communicators.groups()
    targets = [] if gloo_only else communicators.abortable(groups)
    nccl = "nccl" in map(communicators.kind, targets)
    # Before the abort, so that the main thread knows before it can use a wrong value.
    communicators.aborted |= bool(groups)
    if nccl and rank:
        rank.exit_due = True
        interrupts.nudge(rank)
    communicators.abort(targets)
    sockets.cut_gloo()
    if nccl:
        warn("aborted its NCCL communicators; tensors on the GPU may now hold wrong values")


class Watchdog:
    def __init__(self, rank: Rank) -> None:
        self._rank = rank
        self._lifeline = Lifeline(rank.spec.supervisor, rank.channel.fd)
        self._blocked_since: float | None = None
        self._abort_time: float | None = None
        self._abort_reported = False
        self._next_tick = 0.0

    def run(self) -> None:
        rank = self._rank
        while not rank.orphaned:
            alive = self._lifeline.wait(TICK if rank.stopping else None)
            for message in rank.channel.receive():
                self._obey(message)
            if not alive or rank.channel.ended:
                self._become_orphan()
            elif rank.stopping and time.monotonic() >= self._next_tick:
                self._tick()
        while True:
            time.sleep(TICK)
            self._tick()

    def _obey(self, message: object) -> None:
        rank = self._rank
        if isinstance(message, Watch):
            rank.stopping = True
        elif isinstance(message, Release):
            rank.released.set()
        elif isinstance(message, Inspect):
            with rank.torch_lock:
                rank.send(Stack(main_stack(rank), progress(rank).counts))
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
        rank.channel.ended = rank.orphaned = True
        # Python prints an error for each wake-up that it cannot write.
        os.dup2(os.open(os.devnull, os.O_WRONLY | os.O_NONBLOCK), rank.wakeup_fd, inheritable=False)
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
            rank.channel.send(report, wait=False)
            if self._abort_time is not None:
                self._follow_abort(now - self._abort_time)
            elif rank.orphaned and now - (self._blocked_since or now) > _ORPHAN_ABORT_AFTER:
                self._abort()
            due = rank.interrupt_due or rank.exit_due
            if rank.answered and (due or report.counts or sockets.store_ports):
                interrupts.nudge(rank)

    def _follow_abort(self, elapsed: float) -> None:
        if not self._abort_reported and communicators.join_aborts(0):
            self._abort_reported = self._rank.send(Aborted())
        # Last, because torch logs a C++ stack for each store call that fails.
        blocked = time.monotonic() - (self._blocked_since or float("inf"))
        if min(elapsed, blocked) > _STORE_CUT_DELAY and not self._rank.destroying:
            sockets.cut_stores()
