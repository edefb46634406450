"""Gives the stop's signal, and the grace, to trainers that run below a rank's own process."""

from .._system.signals import STOPS
from .actions import PassDown, Result
from .state import RankState, State


def is_owed(state: State, rank: RankState) -> bool:
    """Whether a rank has ended in a way that may have left a trainer behind, unsignalled."""
    if not state.rules.passes_down or not rank.death or rank.passed_down == "after its end":
        return False
    code = rank.death.code or 0
    by_stop_signal = -code in STOPS or code - 128 in STOPS
    return rank.killed_at is None and (by_stop_signal or state.stop is not None)


def pass_down(state: State, now: float) -> Result:
    stop = state.stop
    if not stop or not state.rules.passes_down or state.phase != "running":
        return state, ()
    actions = []
    for index, rank in enumerate(state.ranks):
        if rank.signalled and ((rank.alive and rank.passed_down == "no") or is_owed(state, rank)):
            rank = rank._replace(passed_down="in its life" if rank.alive else "after its end")
            state = state.with_rank(index, rank)._replace(heirs=None)
            actions.append(PassDown(index, stop.signum))
    return state, tuple(actions)


def holds_up_the_sweep(state: State, now: float) -> bool:
    if state.impatient or (state.stop and now >= state.stop.at + state.stop.grace):
        return False
    return state.heirs != () or any(is_owed(state, rank) for rank in state.ranks)
