"""Finds the rank that left early, when Gloo has failed its peers and they look like the cause."""

import re
from collections.abc import Sequence

from ..._protocol.messages import Seen
from ..outcome import Blame, Outcome, RankEnd
from . import verdicts
from .verdicts import Hang, Standing

_CLOSED = r"(closed|reset) by peer|Socket closed|Broken pipe"


def explain(outcome: Outcome) -> Outcome:
    failures = outcome.failures
    if outcome.cause.kind != "failure" or failures[0].blame != Blame.COMMUNICATION:
        return outcome
    first = failures[0]
    if not re.search(_CLOSED, first.summary) or not first.parting:
        return outcome
    hang = _hang_of(first, outcome.ranks)
    return outcome._replace(early_exit=hang) if hang.gone else outcome


def _hang_of(failed: RankEnd, ranks: Sequence[RankEnd]) -> Hang:
    early = {
        each.rank
        for each in ranks
        if each.blame == Blame.NONE
        and (each.left_at < failed.at if each.parting else each.end == "finished")
    }
    # Only these two kinds matter. Any other rank has at most echoed the failure.
    standings = [
        Standing(each.rank, Seen(each.parting), gone=each is not failed)
        if each is failed or each.rank in early
        else Standing(each.rank, Seen())
        for each in ranks
    ]
    # One that called os._exit has not said how far it got.
    unknown = tuple(each.rank for each in ranks if each.rank in early and not each.parting)
    hang = verdicts.describe(standings, unknown)
    return hang._replace(waits=tuple(wait._replace(where=failed.where) for wait in hang.waits))
