"""What a rank reports in a stop: what it has queued, and what each of its threads waits for."""

import sys
from contextlib import suppress
from types import FrameType

from ..._protocol import frames
from ..._protocol.groups import Counts
from ..._protocol.messages import Progress
from ..._protocol.sightings import Sighting
from ..._system.pristine import time
from ..current import CurrentRank
from ..groups import communicators, gpu_work, sockets
from ..groups.communicators import Status
from ..saves import in_progress, positions, threads
from . import blocking, calls, ledger, other_threads, queued
from .blocking import Block


class Reporter:
    """The main thread counts as blocked from the first nudge that it has not answered."""

    def __init__(self, rank: CurrentRank, blocked_for: float) -> None:
        self._rank, self._ran_at = rank, time.monotonic() - blocked_for
        self._is_first, self._was_busy = True, False
        self._ended: Counts = {}  # NCCL's counts, when the GPU was last seen idle
        self._last_seen: object = None
        self._reads: dict[tuple[int, int], float] = {}  # by frame and place, since when

    def report(self) -> Progress:
        rank, now = self._rank, time.monotonic()
        if rank.answered and not self._is_first:
            self._ran_at = now
        self._is_first = False
        top, busy = blocking.main_frame(rank), self._is_busy()
        since = rank.draining_since or (None if rank.answered else self._ran_at)
        if since and top and (awaited := calls.awaited_work(top)):
            since = awaited[1]
        call, where = in_progress.on_main_thread(top), frames.where(frames.stack_of(top))
        if call and where:
            where += ", in a save" if call.optimizer is None else ", in optimizer.step()"
        saving = call is not None or threads.are_saving(rank)
        report = Progress(None, where, since and now - since, busy=busy, saving=saving)
        if communicators.C10D not in sys.modules:
            return report._replace(sighting=Sighting())
        with suppress(Exception):  # whatever the script has done to torch, we go on
            report = self._with_waits(report, top, now)
        if (report.in_a_wait or (busy and since)) and not (call and call.optimizer is not None):
            return report._replace(position=positions.read(is_final=False))
        return report

    def _is_busy(self) -> bool:
        counts = communicators.counts()
        busy = communicators.has_nccl(communicators.groups()) and gpu_work.is_busy(0.02)
        if not (busy or self._was_busy or gpu_work.is_capturing()):  # else the look is an old one
            self._ended = counts
        self._was_busy = busy
        return busy

    def _with_waits(self, report: Progress, top: FrameType | None, now: float) -> Progress:
        rank = self._rank
        waiting = other_threads.waiting(rank.main_thread)
        readers = self._readers(now, report.busy)
        # Even before it counts as blocked, since it takes two looks to see that Gloo is at rest.
        block = blocking.block_of(rank)
        in_a_wait = block is not None and report.blocked is not None
        threads_blocked = now - max(began for _, began in waiting.values()) if waiting else None
        if joined := waiting.get(blocking.awaited_thread(rank, top, waiting) or 0):
            block, report = Block(work=joined[0]), report._replace(blocked=threads_blocked)
        elif reader := blocking.awaited_thread(rank, top, readers):
            block, report = Block(gpu="device"), report._replace(blocked=now - readers[reader])
        elif report.busy and not (block and (block.calls or block.work is not None)):
            # A launch or the allocator can block as well as a read. Only the queue tells why.
            block = (block or Block())._replace(gpu="device")
        status = {key: Status(-1, n) for key, n in self._ended.items() if key.backend == "nccl"}
        status |= communicators.nccl_status() if report.busy and report.blocked else {}
        sighting = queued.sight(rank, block, status, [work for work, _ in waiting.values()])
        if not self._is_at_rest(sighting):
            sighting, waiting = sighting._replace(behind=(), threads=()), {}
        if report.blocked is None or block is None:
            sighting = sighting._replace(behind=())
        report = report._replace(sighting=sighting, in_a_wait=in_a_wait)
        report = report._replace(threads_blocked=threads_blocked if waiting else None)
        blocked = waiting.keys() | readers.keys()
        if not sighting.behind or not other_threads.may_act(rank.main_thread, blocked):
            return report
        others = other_threads.tops(rank.main_thread).keys() - blocked
        in_groups = any(book.threads.keys() & others for book in ledger.books())
        return report._replace(threads="in groups" if in_groups else "busy")

    def _readers(self, now: float, is_busy: bool) -> dict[int, float]:
        """The other threads that stand at a read of the GPU, with since when."""
        tops = other_threads.tops(self._rank.main_thread).items() if is_busy else ()
        places = {i: (id(top), top.f_lasti) for i, top in tops if blocking.is_at_a_read(top)}
        self._reads = {place: self._reads.get(place, now) for place in places.values()}
        return {ident: self._reads[place] for ident, place in places.items()}

    def _is_at_rest(self, sighting: Sighting) -> bool:
        """Part of a Gloo collective can end without the rest, so nothing may have moved."""
        if all(key.backend != "gloo" for key in sighting.awaited_groups):
            return True
        signs = sockets.gloo_traffic(or_lost=True), sockets.gloo_ticks(with_main=False)
        before, self._last_seen = self._last_seen, (sighting.counts, sighting.messages, signs)
        return None not in signs and before == self._last_seen
