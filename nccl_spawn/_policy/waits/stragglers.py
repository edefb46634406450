"""Finds the ranks that the others keep waiting for. That leads to words alone.

The time that an operation itself takes is the same for all. So the others lose to a rank whatever
they wait more than it does.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from ..._protocol.groups import GroupKey
from ..._protocol.messages import IN_LOADER, Tally
from ..actions import Result, SayStraggler
from ..outcome import Straggler
from ..state import Load, RankState, State
from . import hangs

KEPT = 5  # tallies
_SPANS = (2, KEPT)
_LEAST_SECONDS = 15.0
_LOSS = 0.2
_LEAST_KEPT = 0.25  # of the time. A share of less than that would rest on few samples
_SURE = 5.0  # standard errors of the sampling, since a long job asks this very often
_ONE_OFF = 3  # long waits, such as for an evaluation that two tallies share and then a save


def share_in_waits(rank: RankState) -> float | None:
    seconds = sum(each.seconds for each in rank.tallies[-2:])
    return sum(each.waited for each in rank.tallies[-2:]) / seconds if seconds else None


def loads(state: State) -> tuple[Load, ...]:
    """This node's, once all its ranks have told of the same time."""
    told = [(i, rank.tallies) for i, rank in enumerate(state.ranks) if rank.alive and rank.tallies]
    if len({tallies[-1].window for _, tallies in told}) != 1:
        return ()
    found = (_load(state, i, span, tallies[-span:]) for span in _SPANS for i, tallies in told)
    return tuple(filter(None, found))


def _load(state: State, index: int, span: int, tallies: Sequence[Tally]) -> Load | None:
    """A pipeline's stages wait unevenly by design."""
    seconds, waited = sum(t.seconds for t in tallies), sum(t.waited for t in tallies)
    if seconds < _LEAST_SECONDS or any(each.has_messages for each in tallies):
        return None
    one_off = sum(sorted(wait for each in tallies for wait in each.long_waits)[-_ONE_OFF:])
    places: Counter[str] = Counter()
    for each in tallies:
        places.update(each.places)
    return Load(
        state.number(index),
        state.rules.host,
        (tallies[-1].window, span),
        sum(each.samples for each in tallies),
        waited / seconds,
        one_off / seconds,
        {place: spent / seconds for place, spent in places.items()},
        frozenset().union(*(each.groups for each in tallies)),
    )


def judge(state: State, now: float) -> Result:
    """Node 0 does, and the other nodes take its word."""
    pacing = state.pacing
    if not hangs.has_pulses(state):
        return state, ()
    if pacing.has_news:
        pacing = pacing._replace(own=loads(state), has_news=False)
    found = state.others[0].stragglers if state.node and any(r.tallies for r in state.ranks) else ()
    parts = (pacing.own, *(view.loads for view in state.others.values()))
    if not state.node and parts != pacing.judged and all(parts):
        pacing = pacing._replace(judged=parts)
        if len({part[0].period[0] for part in parts}) == 1:
            found = tuple(_among([each for part in parts for each in part]))
    latest = {each.rank: each for each in found}
    known = {each.rank: each for each in state.stragglers}
    news = [each for rank, each in latest.items() if rank not in known]
    state = state._replace(pacing=pacing, stragglers=tuple({**known, **latest}.values()))
    return state, tuple(map(SayStraggler, news[:3]))


def _among(everyone: Sequence[Load]) -> Iterator[Straggler]:
    """In ever larger groups, so that the largest has the last word."""
    groups: dict[tuple[GroupKey, object], list[Load]] = defaultdict(list)
    for each in everyone:
        for key in each.groups:
            groups[key, each.period].append(each)
    for members in sorted(groups.values(), key=len):
        others = len(members) - 1
        waited, one_off = sum(each.share for each in members), sum(each.one_off for each in members)
        for each in members if others else ():
            # The time of a one-off wait is left out for the awaited rank too.
            their_one_off = (one_off - each.one_off) / others
            theirs = _steady((waited - each.share) / others - their_one_off, their_one_off)
            own = _steady(each.share - each.one_off, max(each.one_off, their_one_off))
            variance = (own * (1 - own) + theirs * (1 - theirs) / others) / each.samples
            if theirs - own > max(_LOSS, _SURE * variance**0.5):
                yield _described(each, [other for other in members if other is not each])


def _steady(waited: float, left_out: float) -> float:
    return min(max(waited, 0) / max(1 - left_out, _LEAST_KEPT), 1)


def _described(slow: Load, others: Sequence[Load]) -> Straggler:
    def excess(place: str) -> float:
        return slow.places[place] - sum(each.places.get(place, 0) for each in others) / len(others)

    share = sum(each.share for each in others) / len(others) - slow.share
    where, in_loader, _ = max(slow.places, key=excess, default="").partition(IN_LOADER)
    return Straggler(slow.rank, slow.host, round(share, 2), where, bool(in_loader))
