"""Finds the collective at which the ranks began to call from different lines. It is a guess.

Ranks may rightly do so: a root may have a line of its own, or they may take turns at two lines.
Neither shifts what follows, so a difference counts only if both ranks use one of the two lines,
and one rank has used one of them more often.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from ..._protocol.groups import GroupKey
from ..._protocol.sightings import History, Origin, Sighting

_KINDS = 8  # of histories, that are compared with the commonest


class Side(NamedTuple):
    ranks: tuple[int, ...]
    origin: Origin | None  # None: it is too long ago


class OutOfStep(NamedTuple):
    group: GroupKey
    number: int
    sides: tuple[Side, Side]
    is_first: bool = True  # else the history begins there


def find(sightings: Mapping[int, Sighting | None], groups: list[GroupKey]) -> OutOfStep | None:
    """In the first of these groups that has one."""
    alike: dict[GroupKey, dict[History, list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, sighting in sightings.items():
        for key, history in sighting.history.items() if sighting else ():
            alike[key][history].append(rank)
    for key in dict.fromkeys(groups):
        kinds = sorted(alike[key].items(), key=lambda kind: -len(kind[1]))[:_KINDS]
        found = (_between(key, *kinds[0], *other) for other in kinds[1:])
        if first := min(filter(None, found), key=lambda each: each.number, default=None):
            return first
    return None


def _between(
    key: GroupKey, one: History, ones: list[int], other: History, others: list[int]
) -> OutOfStep | None:
    end = min(one.last, other.last)  # the last may be the hang itself
    calls, others_calls = _calls(one, end), _calls(other, end)
    shared = calls.keys() & others_calls.keys()
    uneven = {line for line, _ in calls.items() ^ others_calls.items()}
    # Where both came to a new line at once, they were in step.
    firsts = {each[:3] for each in one.origins} & {each[:3] for each in other.origins}
    last_in_step = max((first for _, _, first in firsts), default=0)
    for number, pair in sorted(_pairs(one, other), key=lambda each: each[0]):
        lines = {each[:2] for each in pair if each}
        differs = len(lines) == 2 and lines & shared and lines & uneven
        is_shift = differs if all(pair) else shared & uneven
        if is_shift and last_in_step < number < end:
            is_first = not all(pair) or number == 1 or number > max(one.start, other.start) + 1
            sides = Side(tuple(ones), pair[0]), Side(tuple(others), pair[1])
            return OutOfStep(key, number, sides, is_first)
    return None


def _calls(history: History, end: int) -> dict[tuple[object, ...], int]:
    """From each line, before that number."""
    later = Counter(map(history.origin_of, range(max(end, history.start), history.last + 1)))
    return {each[:2]: each.calls - later[each] for each in history.origins}


def _pairs(one: History, other: History) -> Iterator[tuple[int, tuple[Origin | None, ...]]]:
    """What each called, by number: lately every one, and before that the first from each line."""
    start = max(one.start, other.start)
    firsts = [{each.first: each for each in history.origins} for history in (one, other)]
    for number in firsts[0].keys() | firsts[1].keys():
        if number < start:
            yield number, (firsts[0].get(number), firsts[1].get(number))
    for number in range(start, min(one.last, other.last)):
        if all(pair := (one.origin_of(number), other.origin_of(number))):
            yield number, pair
