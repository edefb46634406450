"""What each rank of the job means to those that may wait for it, while a grace runs."""

from ..._protocol.sightings import Sighting
from .. import blame
from ..state import Peer, RankState, State
from ..waits import hangs
from . import stops

_FRESH = 0.5  # seconds. A rank that has been silent for longer may have moved on


def has_waited(state: State, since: float | None, now: float) -> bool:
    return since is not None and now >= since + state.rules.settings.abort_after


def own(state: State, now: float) -> tuple[Peer, ...]:
    launched = (_peer(state, state.number(i), rank, now) for i, rank in enumerate(state.ranks))
    never = range(len(state.ranks), 0 if state.launching else state.rules.nprocs)
    return (*launched, *(Peer(state.number(i), Sighting(), gone=True) for i in never))


def _peer(state: State, number: int, rank: RankState, now: float) -> Peer:
    progress, sighting = rank.progress, rank.progress.sighting
    is_blocked = has_waited(state, rank.waiting_since, now)
    is_of_this_stop = state.stop and rank.position_at >= state.stop.at - blame.SAME_SIGNAL
    position = rank.position if is_of_this_stop else None
    if position is None and is_blocked and rank.signalled_at is not None:
        position = progress.position
    if not rank.alive or (rank.left and not (progress.busy and sighting)):
        return Peer(number, hangs.parting(rank), gone=True, position=position)
    if rank.left and sighting:  # it waits for its GPU, and its last word on its counts is newer
        last = rank.left.sighting
        sighting = sighting._replace(counts=last.counts, messages=last.messages)
    is_unaware = stops.is_unaware(state, rank)
    # A thread that has never used a group is not waited for by a rank that knows of no stop.
    is_alone = progress.threads == "idle" or (progress.threads == "busy" and is_unaware)
    is_being_freed = bool(sighting and not rank.cut.isdisjoint(sighting.awaited_groups))
    is_fresh = now <= (rank.waiting_since or 0) + (progress.blocked or 0) + _FRESH
    is_still = is_blocked and is_fresh and (is_alone or bool(rank.left)) and not is_being_freed
    gone = bool(rank.left) or rank.final
    return Peer(number, sighting, gone, progress.busy, is_blocked, is_still, is_unaware, position)


def of_job(state: State, now: float, is_cut_off: bool) -> list[Peer]:
    """`is_cut_off`: a node is lost. So its ranks are gone, once we know which are not its."""
    heard = [state.others[node].peers for node in stops.awaited_nodes(state)]
    ended = (view.peers for view in state.others.values() if view.end)
    known = {each.rank: each for part in (*ended, *heard, own(state, now)) for each in part}
    rest = set(range(state.size)) - known.keys()
    return [*known.values(), *(Peer(rank, gone=is_cut_off and all(heard)) for rank in rest)]
