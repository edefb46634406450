"""Aborts NCCL in the whole job, once every rank of every node has looked at its own work.

An aborted kernel still sends, so the next rank in the ring can finish its collective with a wrong
value and no error. So each rank first notes whether it has work outstanding. Then all abort, the
idle ones too, which makes any later collective raise.
"""

from ..._protocol.abort_mark import Mark
from ..._protocol.groups import of_backend
from ..._protocol.messages import Abort, Announce, Why
from .. import other_nodes
from ..actions import Action, Nudge, Result, SetMark, Tell
from ..state import AbortRound, RankState, State
from . import deadlines, stops

LEAST_WAIT = 0.5  # for an answer, in a round that begins late


def advance(state: State, now: float) -> Result:
    if state.phase != "running":
        return state, ()
    state, announcements = _open(state, now)
    current = state.round
    if current.stage == "marking" and not any(_is_awaited(state, r, now) for r in state.ranks):
        state = state._replace(round=current._replace(stage="marked"))
    if state.round.stage != "marked" or _awaits_nodes(state, now):
        return state, announcements
    state, orders = _begin(state, now)
    return state, (*announcements, *orders)


def _listeners(state: State) -> list[int]:
    return [i for i, rank in enumerate(state.ranks) if rank.answers and rank.killed_at is None]


def _open(state: State, now: float) -> Result:
    current = state.round
    number, why = current.number, None
    for view in state.others.values():
        if view.round > number:
            number, why = view.round, view.why
    if not why and current.stage == "begun":
        number, why = number + 1, _wanted(state)
    if not why:
        return state, ()
    told = (Tell(index, Announce()) for index in _listeners(state))
    state = state._replace(round=AbortRound(number, why, now, "marking"))
    return state, (SetMark(Mark(number, number - 1)), *told)


def _wanted(state: State) -> Why | None:
    for rank in (state.ranks[index] for index in _listeners(state)):
        if rank.wants_abort:
            return rank.wants_abort
        # The ranks of a node whose supervisor has died abort by themselves, and cannot tell us.
        counts = rank.progress.sighting.counts if rank.progress.sighting else {}
        is_exposed = rank.abort_at is None and of_backend("nccl", counts)
        if is_exposed and other_nodes.losses(state):
            return Why("lost")
    return None


def _patience_ends(state: State) -> float:
    return max(state.round.at + LEAST_WAIT, deadlines.late_point(state, state.round.at))


def _is_awaited(state: State, rank: RankState, now: float) -> bool:
    """One that holds the GIL cannot answer. If we go on without it, it must assume the worst."""
    if not rank.answers or rank.killed_at is not None:
        return False
    if rank.marked >= state.round.number or (rank.final and not rank.progress.busy):
        return False
    return now < _patience_ends(state)


def _awaits_nodes(state: State, now: float) -> bool:
    views = (state.others[node] for node in stops.awaited_nodes(state))
    is_late = now >= _patience_ends(state) + LEAST_WAIT
    return not is_late and any(view.marked < state.round.number for view in views)


def _begin(state: State, now: float) -> Result:
    number, why = state.round.number, state.round.why
    assert why is not None
    ranks, nudges = list(state.ranks), []
    orders: list[Action] = []
    for index in _listeners(state):
        rank = ranks[index]
        ranks[index] = rank._replace(wants_abort=None, abort_at=now, aborted=False)
        nudges += [] if rank.final else [Nudge(index)]
        orders.append(Tell(index, Abort(why)))
    state = state._replace(ranks=tuple(ranks), round=state.round._replace(stage="begun"))
    return state, (SetMark(Mark(number, number)), *nudges, *orders)
