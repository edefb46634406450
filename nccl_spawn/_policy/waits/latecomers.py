"""Finds the ranks that were awaited, when a group's own timeout has failed those that waited."""

import re

from ..._protocol.groups import UNCOUNTED
from ..._protocol.messages import Seen
from ..._protocol.sightings import RECV, SEND, Sighting
from ..outcome import Blame, Outcome, RankEnd
from . import verdicts
from .verdicts import Standing

_TIMED_OUT = r"[Tt]imed out|wait timeout|failed to pass monitoredBarrier"


def explain(outcome: Outcome) -> Outcome:
    failures = outcome.failures if outcome.cause.kind == "failure" else []
    # One that times out closes its connections, so a peer that waits with it may fail first.
    first = next(filter(_has_timed_out, failures), None)
    if first is None or (first is not failures[0] and failures[0].blame != Blame.COMMUNICATION):
        return outcome
    others = [each for each in outcome.ranks if each.found and each.blame > Blame.COMMUNICATION]
    if first.wait_before_abort:
        # torch ends the wait a moment before the process. Then only a peer's counts show it.
        behind = [each for each in others if _is_behind(each.parting, first.wait_before_abort)]
        if not (behind or first.was_waiting):
            return outcome
    else:
        awaited = _awaited_by(first, outcome)
        behind = [each for each in others if each.rank in awaited]
    others = behind or others
    late = tuple(each.rank for each in [each for each in others if not each.was_waiting] or others)
    first = first._replace(at=failures[0].at - 1e-6)
    ranks = (first if each.rank == first.rank else each for each in outcome.ranks)
    return outcome._replace(ranks=tuple(ranks), early_exit=None, latecomers=late)


def _has_timed_out(rank: RankEnd) -> bool:
    """On NCCL, torch's watchdog aborts the process, or the communicator first."""
    has_raised = rank.blame == Blame.COMMUNICATION and re.search(_TIMED_OUT, rank.summary)
    return bool(has_raised or rank.wait_before_abort)


def _is_behind(peer: Sighting | None, waiter: Sighting) -> bool:
    """Whether it has ended without its part in an operation that the waiter had begun."""
    if peer is None:
        return False
    counts = {key: count for key, count in peer.counts.items() if count != UNCOUNTED}
    return any(count < waiter.counts.get(key, 0) for key, count in counts.items()) or any(
        peer.messages.get((key, SEND if name == RECV else RECV, waiter.seat), 0) < count
        for (key, name, seat), count in waiter.messages.items()
        if seat == peer.seat and key in counts
    )


def _awaited_by(failed: RankEnd, outcome: Outcome) -> set[int]:
    """Only its own last operations are taken to be open."""
    standings = [
        Standing(each.rank, Seen(each.parting), gone=each is not failed) for each in outcome.ranks
    ]
    return {rank for wait in verdicts.describe(standings).waits for rank in wait.awaited}
