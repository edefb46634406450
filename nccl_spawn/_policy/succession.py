"""Gives the stop's signal, and the grace, to trainers that run below a rank's own process."""

from collections.abc import Iterable
from signal import SIGINT

from .._protocol.messages import Awaits, Proceed
from .._system.signals import STOPS
from .actions import PassDown, Result, Survey, Tell
from .events import Surveyed
from .family import Family, Relative
from .state import RankState, State

_PATIENCE = 0.5  # of the grace, for a deferred signal. The rest is for the save
_LONGEST_HOLD = 0.9  # of the grace. The rest is for the wrapper's own clean-up


def is_owed(state: State, rank: RankState) -> bool:
    """Whether a rank has ended in a way that may have left a trainer behind, unsignalled."""
    if not state.rules.passes_down or not rank.death or rank.passed_down == "after its end":
        return False
    code = rank.death.code or 0
    by_stop_signal = -code in STOPS or code - 128 in STOPS
    return rank.killed_at is None and (by_stop_signal or state.stop is not None)


def on_awaits(state: State, index: int, awaits: Awaits) -> Result:
    if state.stop:
        return _survey(state, Survey(index, awaits))
    return state, (Tell(index, Proceed()),) if awaits.reaction == "raises" else ()


def _survey(state: State, *surveys: Survey) -> Result:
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
    return _survey(state, *due)


def on_surveyed(state: State, found: Surveyed) -> Result:
    if not state.stop or state.phase != "running":
        return state, ()
    signum, rank, rules = state.stop.signum, state.ranks[found.rank], state.rules
    state = state._replace(open_surveys=state.open_surveys - 1)
    family = Family(found.members, rank.pid, signum)
    if awaits := found.awaits:
        chosen = family.awaited(awaits, as_torchrun=rules.passes_down)
        if awaits.reaction == "cooperates":  # its step may yet end by itself
            return state._replace(deferred=(*state.deferred, *chosen)), ()
        if awaits.reaction == "raises":  # Ctrl-C runs its clean-up at once under torch too
            savers = (each.pid for each in chosen if signum != SIGINT and signum in each.catches)
            state = state.with_rank(found.rank, rank._replace(held_for=frozenset(savers)))
    else:  # a rank of ours ends its own helpers, or the sweep does
        chosen = family.below_rank(spare_helpers=rules.watchdogs)
        if rank.alive:
            wary = Family(found.members, rank.pid, signum, trusts_shells=False)
            entrusted = (each for each in wary.below_rank(rules.watchdogs) if each not in chosen)
            state = state._replace(deferred=(*state.deferred, *entrusted))
    # What is below a process that has had the signal was spared then, or is part of its save.
    served = {each.pid for each in found.members if each.identity in state.passed_to}
    return _pass_down(state, (each for each in chosen if not family.descends(each, served)))


def _pass_down(state: State, chosen: Iterable[Relative]) -> Result:
    """No process is signalled twice."""
    assert state.stop is not None
    signum = state.stop.signum
    fresh = [each for each in chosen if each.identity not in state.passed_to]
    state = state._replace(
        passed_to=state.passed_to | {each.identity for each in fresh},
        heirs=(*state.heirs, *(each for each in fresh if signum in each.catches)),
    )
    return state, tuple(PassDown(each, signum) for each in fresh)


def pass_deferred(state: State, now: float) -> Result:
    stop = state.stop
    if not stop or not state.deferred or now < stop.at + _PATIENCE * stop.grace:
        return state, ()
    return _pass_down(state._replace(deferred=()), state.deferred)


def release_wrappers(state: State, now: float) -> Result:
    held = [index for index, rank in enumerate(state.ranks) if rank.held_for is not None]
    if not state.stop or not held:
        return state, ()
    is_late = now >= state.stop.at + _LONGEST_HOLD * state.stop.grace
    saving = frozenset(() if is_late else (each.pid for each in state.heirs))
    free = [index for index in held if saving.isdisjoint(state.ranks[index].held_for or ())]
    for index in free:
        state = state.with_rank(index, state.ranks[index]._replace(held_for=None))
    return state, tuple(Tell(index, Proceed()) for index in free)


def on_heir_gone(state: State, pid: int) -> State:
    return state._replace(heirs=tuple(each for each in state.heirs if each.pid != pid))


def holds_up_the_sweep(state: State, now: float) -> bool:
    if state.impatient or (state.stop and now >= state.stop.at + state.stop.grace):
        return False
    is_unfinished = state.open_surveys > 0 or bool(state.heirs)
    return is_unfinished or any(is_owed(state, rank) for rank in state.ranks)
