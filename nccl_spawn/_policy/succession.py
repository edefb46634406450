"""Gives the stop's signal, and the grace, to trainers that run below a rank's own process."""

from .._system.signals import STOPS
from .actions import PassDown, Result, Survey
from .events import Surveyed
from .family import Family
from .state import RankState, State


def is_owed(state: State, rank: RankState) -> bool:
    """Whether a rank has ended in a way that may have left a trainer behind, unsignalled."""
    if not state.rules.passes_down or not rank.death or rank.passed_down == "after its end":
        return False
    code = rank.death.code or 0
    by_stop_signal = -code in STOPS or code - 128 in STOPS
    return rank.killed_at is None and (by_stop_signal or state.stop is not None)


def survey(state: State, *surveys: Survey) -> Result:
    return state._replace(open_surveys=state.open_surveys + len(surveys)), surveys


def survey_if_due(state: State, now: float) -> Result:
    if not state.stop or not state.rules.passes_down or state.phase != "running":
        return state, ()
    due = []
    for index, rank in enumerate(state.ranks):
        if rank.signalled and ((rank.alive and rank.passed_down == "no") or is_owed(state, rank)):
            rank = rank._replace(passed_down="in its life" if rank.alive else "after its end")
            state = state.with_rank(index, rank)
            due.append(Survey(index))
    return survey(state, *due)


def on_surveyed(state: State, found: Surveyed) -> Result:
    """No process is signalled twice."""
    if not state.stop or state.phase != "running":
        return state, ()
    signum, rank = state.stop.signum, state.ranks[found.rank].pid
    family = Family(found.members, signum)
    if found.awaited:
        chosen = family.from_children(rank, found.awaited)
    else:  # a rank of ours ends its own helpers, or the sweep does
        chosen = family.below_rank(rank, spare_helpers=state.rules.watchdogs)
    fresh = [each for each in chosen if (each.pid, each.born) not in state.passed_to]
    state = state._replace(
        open_surveys=state.open_surveys - 1,
        passed_to=state.passed_to | {(each.pid, each.born) for each in fresh},
        heirs=(*state.heirs, *(each for each in fresh if signum in each.catches)),
    )
    return state, tuple(PassDown(each, signum) for each in fresh)


def on_heir_gone(state: State, pid: int) -> State:
    return state._replace(heirs=tuple(each for each in state.heirs if each.pid != pid))


def holds_up_the_sweep(state: State, now: float) -> bool:
    if state.impatient or (state.stop and now >= state.stop.at + state.stop.grace):
        return False
    is_unfinished = state.open_surveys > 0 or bool(state.heirs)
    return is_unfinished or any(is_owed(state, rank) for rank in state.ranks)
