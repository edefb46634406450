"""Aborts NCCL in the whole job, once every rank of every node has looked at its own work.

An aborted kernel still sends, so the next rank in the ring can finish its collective with a wrong
value and no error. So each rank first notes whether it has work outstanding. Then all abort, the
idle ones too, which makes any later collective raise.
"""

from .._protocol.abort_mark import Mark
from .._protocol.groups import of_backend
from .._protocol.messages import Abort, Announce, Why
from . import deadlines, other_nodes, stops
from .actions import Action, Nudge, Result, SetMark, Tell
from .deafness import is_deaf
from .state import AbortRound, RankState, State

DEAF_WAIT = 2.0  # under the time after which a deaf rank is killed, which its peers' aborts precede
LEAST_WAIT = 0.5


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
        is_exposed = rank.abort_at is None and of_backend("nccl", rank.progress.counts)
        if is_exposed and other_nodes.losses(state):
            return Why("lost")
    return None


def _wait_until(state: State, grace: float, wait: float) -> float:
    """Not into the end of the grace, which is for `finally`."""
    since = state.stop.at if state.stop else state.closing_since
    left = wait if since is None else since + grace - deadlines.AFTER_ABORT - state.round.at
    return state.round.at + max(LEAST_WAIT, min(wait, left))


def _is_awaited(state: State, rank: RankState, now: float) -> bool:
    """One that holds the GIL cannot answer. If we go on without it, it must assume the worst."""
    if not rank.answers or rank.killed_at is not None:
        return False
    if rank.marked >= state.round.number or (rank.final and not rank.progress.busy):
        return False
    grace = deadlines.grace_of(state, rank)
    wait = DEAF_WAIT if is_deaf(state, rank) else grace / 3
    return now < _wait_until(state, grace, wait)


def _awaits_nodes(state: State, now: float) -> bool:
    views = (state.others[node] for node in stops.awaited_nodes(state))
    grace = state.rules.settings.shutdown_timeout
    is_late = now >= _wait_until(state, grace, grace / 3) + LEAST_WAIT
    return not is_late and any(view.marked < state.round.number for view in views)


def _begin(state: State, now: float) -> Result:
    number, why = state.round.number, state.round.why
    assert why is not None
    ranks, nudges = list(state.ranks), []
    orders: list[Action] = []
    for index in _listeners(state):
        rank = ranks[index]
        ranks[index] = rank._replace(wants_abort=None, abort_at=now, aborted=False, forced_at=now)
        nudges += [] if rank.final else [Nudge(index)]
        orders.append(Tell(index, Abort(why)))
    state = state._replace(ranks=tuple(ranks), round=state.round._replace(stage="begun"))
    return state, (SetMark(Mark(number, number)), *nudges, *orders)
