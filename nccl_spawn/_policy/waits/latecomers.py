"""Finds the ranks that were awaited, when a group's own timeout has failed those that waited."""

import re

from ..._protocol.messages import Seen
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
    first = first._replace(at=failures[0].at - 1e-6)
    ranks = (first if each.rank == first.rank else each for each in outcome.ranks)
    outcome = outcome._replace(ranks=tuple(ranks), early_exit=None)
    others = [each for each in outcome.ranks if each.found and each.blame > Blame.COMMUNICATION]
    awaited = _awaited_by(first, outcome)
    others = [each for each in others if each.rank in awaited] or others
    late = [each for each in others if not each.was_waiting] or others
    return outcome._replace(latecomers=tuple(each.rank for each in late))


def _has_timed_out(rank: RankEnd) -> bool:
    """On NCCL, torch's watchdog aborts the process."""
    has_raised = rank.blame == Blame.COMMUNICATION and re.search(_TIMED_OUT, rank.summary)
    return bool(has_raised) or rank.was_aborted_in_a_wait


def _awaited_by(failed: RankEnd, outcome: Outcome) -> set[int]:
    """Only its own last operations are taken to be open."""
    standings = [
        Standing(each.rank, Seen(each.parting), gone=each is not failed) for each in outcome.ranks
    ]
    return {rank for wait in verdicts.describe(standings).waits for rank in wait.awaited}
