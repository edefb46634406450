"""Stops a rank whose supervisor has died. With no policy to ask, it keeps to fixed times."""

import signal

from ..._protocol.abort_mark import Mark
from ..._protocol.groups import of_backend
from ..._protocol.messages import Cut, Progress, Why
from ..._system.pristine import time
from ..current import CurrentRank
from ..groups import communicators
from . import freeing

_FREED_AFTER = 1.0  # well inside the guardian's wait
_WARNING = 0.5  # for the node's other orphans to read the mark
_WHY = Why("orphaned")


class Orphan:
    def __init__(self, rank: CurrentRank) -> None:
        self._rank, self._since = rank, time.monotonic()
        self._warned_at: float | None = None
        self._has_cut = False
        rank.released.set()
        self._owes_signal = not rank.stopping
        rank.stopping = True
        if rank.origin != "attached":
            self._signal()

    def _signal(self) -> None:
        rank, is_owed, self._owes_signal = self._rank, self._owes_signal, False
        if is_owed and not rank.ended:
            signal.pthread_kill(rank.main_thread, signal.SIGTERM)

    def act(self, report: Progress) -> None:
        rank, now = self._rank, time.monotonic()
        mark, fd = rank.marks.read(), rank.connection.fds.step_counter
        is_blocked = min(report.blocked or 0, now - self._since) > _FREED_AFTER
        # The guardian ends its wrapper first, which must not go on, and may pass the signal on.
        if now > self._since + _WARNING and not rank.pending.has_had_signal:
            self._signal()
        if mark.announced > rank.marks.carried_out:
            self._warned_at = self._warned_at or now
            if rank.marks.answered == mark.announced and now > self._warned_at + _WARNING:
                Mark(mark.announced, mark.announced).write(fd)
                freeing.carry_out_round(rank, _WHY)
        elif is_blocked and report.busy and rank.spec.is_whole and communicators.live_nccl():
            if rank.connection.detached:
                freeing.ask_for_abort(rank)
            else:
                Mark(mark.announced + 1, mark.begun).write(fd)
        elif is_blocked and not (report.busy or report.saving or self._has_cut):
            self._has_cut = True
            freeing.cut(Cut(of_backend("gloo", communicators.counts()), _WHY, the_rest=True))
