"""The watchdog's watch over a job that is not stopping. It says little while all is well."""

import sys
from contextlib import suppress

from .._protocol import frames
from .._protocol.messages import PULSE_EVERY, Pulse, Seen, Stack
from .._protocol.sightings import Handled
from .._system.stopwatch import Stopwatch
from . import blocking, communicators, computing, failures, ledger, other_threads, queued, sockets
from .current import CurrentRank

_BEAT, _QUICK_BEAT = 1.0, 0.5
_BLOCKED_AFTER = 1.4
_IDLE_AFTER = 1.9
_THREADS_SHOWN = 32


class Monitor:
    def __init__(self, rank: CurrentRank) -> None:
        self._rank, self._clock = rank, Stopwatch()
        self._probe: blocking.Probe | None = None
        self._marks: object = None
        self._status: object = None
        self._moved_at = self._ran_at = self._beat_at = self._said_at = 0.0
        self._spell = 0  # counts the times that the main thread has been found blocked
        self._is_blocked = False
        self._said: tuple[bool, int] = False, 0

    @property
    def interval(self) -> float:
        is_still = self._ran_at < self._beat_at and not self._is_blocked
        return _QUICK_BEAT if is_still and self._beat_at < self._ran_at + _IDLE_AFTER else _BEAT

    def beat(self, at_once: bool = False) -> None:
        self._clock.lap(_BEAT)
        now, rank = self._clock.elapsed, self._rank
        is_due = at_once or now >= self._beat_at + self.interval - 0.05
        # At exit the main thread keeps that lock.
        if is_due and communicators.C10D in sys.modules and rank.torch_lock.acquire(False):
            try:
                with suppress(Exception):  # whatever the script has done to torch, we go on
                    self._beat_at = now
                    self._look(now)
                    self._tell(now)
            finally:
                rank.torch_lock.release()

    def _look(self, now: float) -> None:
        rank = self._rank
        self._probe = self._probe or blocking.Probe()
        has_run = self._probe.has_run() and not blocking.polls(rank)
        last = ledger.lines[-1] if ledger.lines else None
        marks = id(last), last, ledger.replays, communicators.all_counts()
        has_moved, self._marks = marks != self._marks, marks
        block = None if has_run or has_moved else blocking.block_of(rank)
        # A thread that waits for the GPU does not see the queued operations end.
        status = block and communicators.raw_status()
        has_moved |= bool(status and self._status and status != self._status)
        self._status = status
        if has_moved:
            self._moved_at = now
        if has_moved or has_run:
            self._ran_at = now
        is_blocked = block is not None and now >= self._ran_at + _BLOCKED_AFTER
        self._spell += is_blocked and not self._is_blocked
        self._is_blocked = is_blocked

    def _tell(self, now: float) -> None:
        is_idle = now >= self._moved_at + _IDLE_AFTER
        state = is_idle, self._spell * self._is_blocked
        has_news = self._moved_at > self._said_at and now >= self._said_at + PULSE_EVERY
        if state != self._said or has_news:
            pulse = Pulse(now - self._moved_at if is_idle else None)
            if self._is_blocked:
                where = frames.where(frames.stack_of(blocking.main_frame(self._rank)))
                pulse = pulse._replace(spell=self._spell, blocked=now - self._ran_at, where=where)
            if self._rank.send(pulse, wait=False):
                self._said, self._said_at = state, now

    def seen(self) -> Seen:
        self.beat(at_once=True)
        rank = self._rank
        if self._is_blocked and rank.torch_lock.acquire(False):
            try:
                with suppress(Exception):
                    return self._seen()
            finally:
                rank.torch_lock.release()
        return Seen()

    def _seen(self) -> Seen:
        rank = self._rank
        sighting = queued.sight(rank, blocking.block_of(rank), communicators.nccl_status())
        if not sighting.blocked or other_threads.may_act(rank.main_thread):
            return Seen()
        awaited = (sighting.operations[index] for index in sighting.behind)
        # Part of a Gloo collective can end without the rest, so it must be at rest as well.
        if any(each.group.backend == "gloo" for each in awaited):
            signs = sockets.gloo_traffic(), computing.gloo_ticks()
            if None in signs:
                return Seen()
            return Seen(sighting, self._spell, signs, self._handled())
        return Seen(sighting, self._spell, (), self._handled())

    def _handled(self) -> Handled | None:
        found: object = sys._current_exceptions().get(self._rank.main_thread)
        error = found[1] if isinstance(found, tuple) else found  # the first up to Python 3.11
        return failures.stuck_behind(error) if isinstance(error, BaseException) else None

    def stack(self) -> Stack:
        """For a picture. It has no need of proof, so a call that may block is taken to."""
        rank = self._rank
        self._is_blocked &= not rank.stopping
        if not rank.stopping:
            self.beat(at_once=True)
        stack = Stack(frames.stack_of(blocking.main_frame(rank)))
        with rank.torch_lock, suppress(Exception):
            threads = list(other_threads.listed(rank.main_thread))[:_THREADS_SHOWN]
            stack = stack._replace(threads=tuple((n, frames.stack_of(top)) for n, top in threads))
            if communicators.C10D in sys.modules:
                status = communicators.nccl_status() if self._is_blocked else {}
                sighting = queued.sight(rank, blocking.block_of(rank), status)
                stack = stack._replace(sighting=sighting, handled=self._handled())
        return stack
