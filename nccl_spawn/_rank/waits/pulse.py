"""The watchdog's watch over a job that is not stopping. It says little while all is well."""

import sys
from collections import deque
from contextlib import suppress
from types import FrameType

from ..._protocol import frames
from ..._protocol.messages import PULSE_EVERY, Pulse, Seen, Stack
from ..._protocol.paces import Pace
from ..._protocol.sightings import Handled, Sighting
from ..._system.pristine import time
from ..._system.stopwatch import Stopwatch
from .. import failures
from ..current import CurrentRank
from ..groups import communicators, sockets
from . import blocking, clues, history, ledger, other_threads, queued
from .sampling import Sampler

# Beats and reports fall on multiples of these, so that the supervisor wakes once for all ranks.
_BEAT, _QUICK_BEAT = 1.0, 0.5
_BLOCKED_AFTER = 1.4
_THREADS_SHOWN = 32
_RATE_OVER = 10.0
_SAMPLED_FOR = 30.0  # after the last operation
_AWAITED_TIMEOUT = 60.0  # a wait that one ends within this is no deadlock


class Monitor:
    def __init__(self, rank: CurrentRank) -> None:
        self._rank, self._clock = rank, Stopwatch()
        self._sampler = Sampler(rank.main_thread)
        self._probe: blocking.Probe | None = None
        self._line: object = None
        self._counts: object = None
        self._status: object = None
        self._due = self._moved_at = self._ran_at = 0.0
        self._wait_number = 0  # counts the times that the main thread has been found blocked
        self.is_still = False  # it has run no Python between the last two looks
        self.is_blocked = self._polls = False
        self._is_left_behind = False  # it waits for its peers while another thread makes operations
        self._pace, self._spins = Pace(), (0, False)  # the latter in that wait
        self._said, self._said_at, self._said_move = Pulse(), 0.0, 0.0
        self._totals: deque[tuple[float, int]] = deque()

    @property
    def interval(self) -> float:
        """Until the next beat or sample."""
        return max(0.0, min(self._due, self._sampler.due) - time.monotonic())

    def beat(self, is_asked: bool = False) -> None:
        wall, rank = time.monotonic(), self._rank
        if wall >= self._sampler.due:
            self._sample(wall)
        if wall < self._due and not is_asked:
            return
        self._clock.lap(_BEAT)
        now = self._clock.elapsed
        # At exit the main thread keeps that lock.
        if communicators.C10D in sys.modules and rank.torch_lock.acquire(False):
            try:
                with suppress(Exception):  # whatever the script has done to torch, we go on
                    self._look(now)
                    self._tell(now, wall, is_asked)
                    if not rank.connection.detached:
                        self._leave_pace(now, wall)
                    self._tally(now, wall)
            finally:
                rank.torch_lock.release()
        step = _QUICK_BEAT if 0 < now - self._ran_at < _BLOCKED_AFTER else _BEAT
        self._due = (wall // step + 1) * step

    def _sample(self, wall: float) -> None:
        if not self._rank.torch_lock.acquire(False):
            self._sampler.keep_on(False, wall)
            return
        try:
            with suppress(Exception):
                self._sampler.sample(wall)
        finally:
            self._rank.torch_lock.release()

    def _tally(self, now: float, wall: float) -> None:
        is_moving = bool(self._moved_at) and now < self._moved_at + _SAMPLED_FOR
        self._sampler.keep_on(is_moving and not self._rank.debugging, wall)
        self._sampler.is_in_a_long_step = now > self._moved_at
        if is_moving and (tally := self._sampler.take_if_due()):
            self._rank.send(tally, wait=False)

    def _look(self, now: float) -> None:
        rank = self._rank
        self._probe = self._probe or blocking.Probe()
        has_run, line = self._probe.has_run(), ledger.lines[-1] if ledger.lines else None
        has_moved, self.is_still = line is not self._line, not has_run
        self._is_left_behind = has_moved and not has_run and blocking.awaits_peers(rank)
        # In a loop of ours Python runs but the script does not, once it has come there.
        polled, self._polls = self._polls, not has_moved and blocking.polls(rank)
        has_run &= not (polled and self._polls)
        has_moved |= has_run and self.is_blocked  # so it has seen an operation end
        self._line, block = line, None
        if has_moved:  # the usual case, which must be cheap
            self._counts = None
        else:
            counts = ledger.replays, communicators.all_counts()
            has_moved, self._counts = self._counts not in (None, counts), counts
            is_long = now >= self._ran_at + _BLOCKED_AFTER
            block = blocking.block_of(rank) if is_long and not (has_run or has_moved) else None
        # A thread that waits for the GPU does not see the queued operations end.
        status = block and block.gpu and communicators.raw_status()
        has_moved |= bool(status and self._status and status != self._status)
        self._status = status
        if has_moved:
            self._moved_at = now
        if has_moved or has_run:
            self._ran_at = now
        is_blocked = block is not None and not has_moved
        self._wait_number += is_blocked and not self.is_blocked
        self.is_blocked = is_blocked

    def _tell(self, now: float, wall: float, is_asked: bool) -> None:
        """That a wait has ended is news only to a supervisor that has looked at it."""
        said, limit, idle = self._said, self._rank.spec.hang_timeout, now - self._moved_at
        pulse = Pulse(
            idle if limit and idle >= limit / 2 else None, self._wait_number * self.is_blocked
        )
        has_moved = bool(limit) and self._moved_at > self._said_move
        news = (
            pulse.wait_number != said.wait_number,
            (pulse.idle is None) != (said.idle is None),
            has_moved and (is_asked or wall // PULSE_EVERY > self._said_at // PULSE_EVERY),
        )
        if not any(news):
            return
        if self.is_blocked:
            where = frames.where(frames.stack_of(blocking.main_frame(self._rank)))
            pulse = pulse._replace(blocked=now - self._ran_at, where=where, asked=queued.on_nccl())
        if self._rank.send(pulse, wait=False):
            self._said, self._said_at, self._said_move = pulse, wall, self._moved_at

    def _leave_pace(self, now: float, wall: float) -> None:
        rank = self._rank
        if self._moved_at == now and not self._is_left_behind:
            pace = Pace(wall, self._rate(wall))
        else:
            pace = self._pace._replace(rests=self._rests())
        if pace != self._pace:
            pace.write(rank.connection.fds.step_counter, rank.spec.local_rank)
            self._pace = pace

    def _rests(self) -> bool:
        top = blocking.main_frame(self._rank)
        if top is None or not self.is_blocked:
            return clues.only_polls(top)
        if self._spins[0] != self._wait_number:
            self._spins = self._wait_number, self._waits_for_the_gpu(top)
        return self._spins[1]

    def _waits_for_the_gpu(self, top: FrameType) -> bool:
        """A call that we cannot name may as well be computing, unless NCCL has work open."""
        if not communicators.has_nccl(communicators.groups()):
            return False
        block, status = blocking.block_of(self._rank), communicators.nccl_status()
        awaited = queued.sight(self._rank, block, status).awaited_groups
        return blocking.is_at_a_read(top) or any(key.backend == "nccl" for key in awaited)

    def _rate(self, wall: float) -> float:
        totals = self._totals
        total = sum(max(0, count) for count in communicators.all_counts()) + ledger.uncounted()
        if not totals:
            totals.append((wall - _BEAT, 0))
        elif total < totals[-1][1]:  # a group has gone
            totals.clear()
        totals.append((wall, total))
        while len(totals) > 2 and totals[0][0] < wall - _RATE_OVER:
            totals.popleft()
        since, before = totals[0]
        return (total - before) / (wall - since or 1)

    def seen(self) -> Seen:
        self.beat(is_asked=True)
        rank = self._rank
        if self.is_blocked and rank.torch_lock.acquire(False):
            try:
                with suppress(Exception):
                    return self._seen()
            finally:
                rank.torch_lock.release()
        return Seen()

    def blocked_for(self) -> float:
        """At least so long, the main thread has run no Python."""
        self._clock.lap(_BEAT)
        if self._probe is None or not self._probe.has_run():
            return self._clock.elapsed - self._ran_at if self._probe else 0.0
        self._ran_at = self._clock.elapsed
        return 0.0

    def _seen(self) -> Seen:
        rank = self._rank
        waiting = other_threads.waiting(rank.main_thread)
        works, status = [work for work, _ in waiting.values()], communicators.nccl_status()
        sighting = queued.sight(rank, blocking.block_of(rank), status, works, for_a_verdict=True)
        if not sighting.blocked or other_threads.may_act(rank.main_thread, waiting):
            return Seen()
        if self._near_timeout(sighting) is not None:
            return Seen()
        # Part of a Gloo collective can end without the rest, so it must be at rest as well.
        if any(key.backend == "gloo" for key in sighting.awaited_groups):
            signs = sockets.gloo_traffic(), sockets.gloo_ticks(with_main=True)
            if None in signs:
                return Seen()
            return Seen(sighting, self._wait_number, signs, self._handled())
        return Seen(sighting, self._wait_number, (), self._handled())

    def _near_timeout(self, sighting: Sighting) -> float | None:
        seconds = clues.timeout(blocking.main_frame(self._rank), sighting)
        waited = self._clock.elapsed - self._ran_at
        # One that is long past has not ended the wait, as NCCL's need not.
        return seconds if seconds and abs(seconds - waited) <= _AWAITED_TIMEOUT else None

    def _handled(self) -> Handled | None:
        found: object = sys._current_exceptions().get(self._rank.main_thread)
        error = found[1] if isinstance(found, tuple) else found  # the first up to Python 3.11
        return failures.stuck_behind(error) if isinstance(error, BaseException) else None

    def stack(self) -> Stack:
        """For a picture. It has no need of proof, so a call that may block is taken to."""
        rank = self._rank
        self.is_blocked &= not rank.stopping
        if not rank.stopping:
            self.beat(is_asked=True)
        top = blocking.main_frame(rank)
        stack = Stack(frames.stack_of(top))
        with rank.torch_lock, suppress(Exception):
            threads = tuple(other_threads.listed(rank.main_thread))[:_THREADS_SHOWN]
            stack = stack._replace(threads=threads, lock=clues.lock(top))
            stack = stack._replace(is_transferring=sockets.is_transferring())
            if communicators.C10D in sys.modules:
                status = communicators.nccl_status() if self.is_blocked else {}
                sighting = queued.sight(rank, blocking.block_of(rank), status)
                call = blocking.call_name(rank) if self.is_blocked else ""
                stack = stack._replace(sighting=sighting, handled=self._handled(), call=call)
                members = {**queued.small_groups(), **sighting.members}
                sighting = sighting._replace(history=history.read(), members=members)
                stack = stack._replace(sighting=sighting, timeout=self._near_timeout(sighting))
        return stack
