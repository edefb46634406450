"""What a picture shows of each rank of the job, on this node or another."""

from collections import defaultdict
from collections.abc import Iterator

from ..._protocol import frames
from ..._protocol.groups import GroupKey
from ..._protocol.messages import Seen
from ..._protocol.sightings import Operation
from .. import blame
from ..outcome import RankEnd
from ..state import Inspection, RankView, State
from . import hangs, standstill, stragglers, verdicts
from .verdicts import Hang, Standing, Wait


def own(state: State, taken: Inspection, now: float) -> tuple[RankView, ...]:
    ends = blame.judge_all(state, now)
    return tuple(_view_of(state, i, taken, ends[i], now) for i in range(len(state.ranks)))


def _view_of(state: State, index: int, taken: Inspection, end: RankEnd, now: float) -> RankView:
    rank, stack = state.ranks[index], taken.stacks.get(index)
    sighting = stack and stack.sighting
    if hangs.is_gone(rank) or (rank.left and sighting and not sighting.operations):
        sighting = hangs.parting(rank)
        if sighting and rank.left:
            sighting = sighting._replace(history=rank.left.sighting.history)
    waited = now - rank.blocked_since if rank.wait_number else 0
    seen = Seen(sighting, handled=stack and stack.handled)
    return RankView(
        Standing(end.rank, seen, waited, hangs.is_gone(rank)),
        stack and stack._replace(sighting=None, handled=None),
        index in taken.silent,
        None if rank.alive else end._replace(traceback="", stack=(), parting=None, found=()),
        taken.workers.get(index, ()),
        _activity(taken, index),
        stragglers.share_in_waits(rank),
    )


def _activity(taken: Inspection, index: int) -> str:
    samples = taken.samples.get(index, ())
    if len(samples) < 2:
        return ""
    (began, first), (ended, last) = samples[0], samples[-1]
    is_busy = last.seconds - first.seconds > standstill.BUSY * (ended - began)
    return "stopped" if last.doing == "is stopped" else "busy" if is_busy else "idle"


def of_others(state: State, number: int) -> Iterator[RankView]:
    """A node that has not answered has none, unless it has said how its ranks ended."""
    for view in state.others.values():
        if view.pictured >= number and view.views:
            yield from view.views
        elif view.end:
            for end in view.end.ranks:
                yield RankView(Standing(end.rank, Seen(end.parting), gone=True), end=end)


def hang_in(views: tuple[RankView, ...], is_proven: bool) -> Hang:
    silent = (each.standing for each in views if each.silent)
    suspects = tuple(each.rank for each in silent if not each.gone)
    standings = [verdicts.unbuffered(each.standing) for each in views]
    return verdicts.describe(standings, suspects)._replace(is_deadlock=is_proven)


def unexplained(views: tuple[RankView, ...], hang: Hang) -> list[Wait]:
    """The long waits for which the replay has no reason."""
    held = {rank for wait in hang.waits if wait.blocked for rank in wait.ranks}
    alike = defaultdict(list)
    for standing, stack, *_ in views:
        if stack and stack.call and standing.rank not in held:
            alike[stack.call, frames.where(stack.frames)].append(standing)
    everyone, waits = {each.standing.rank for each in views}, []
    for (call, where), there in alike.items():
        ranks = tuple(each.rank for each in there)
        operation = Operation(GroupKey("", "", 0, 0), call, 0)
        others, seconds = tuple(sorted(everyone - set(ranks))), min(each.seconds for each in there)
        waits.append(Wait(ranks, operation, others, False, where, seconds, True, is_guess=True))
    return waits
