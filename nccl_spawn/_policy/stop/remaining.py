"""Gives what is still there when the ranks have ended the rest of the grace, and then sweeps."""

from ..._system.signals import PASSED
from ..._system.sweep import Leftover
from ..actions import ListRemaining, Result
from ..state import Rest, State
from . import deadlines

REAP_WAIT = 1.0  # then a rank that outlives SIGKILL is left to the sweep
LOOK_EVERY = 0.1


def on_listed(state: State, processes: tuple[Leftover, ...]) -> State:
    ranks = {rank.pid for rank in state.ranks if rank.alive}
    others = tuple(each for each in processes if each.pid not in ranks)
    return state._replace(rest=state.rest and state.rest._replace(processes=others))


def sweep_if_due(state: State, now: float) -> Result:
    if state.phase == "preparing" and state.stop:
        return state._replace(phase="sweeping"), ()
    if state.phase != "running" or state.launching or not _have_ranks_ended(state, now):
        return state, ()
    rest = state.rest or Rest(now, float("-inf"))
    deadline = (state.stop.at if state.stop else rest.since) + deadlines.grace(state)
    if state.stop and state.stop.signum in PASSED:  # that grace is for the ranks' save
        deadline = min(deadline, rest.since + state.rules.settings.shutdown_timeout)
    is_hurried = state.impatient or state.has_killed_all or not state.rules.waits_for_the_rest
    if rest.processes == () or not state.children or now >= deadline or is_hurried:
        return state._replace(phase="sweeping"), ()
    if now < rest.listed_at + LOOK_EVERY:
        return state, ()
    return state._replace(rest=rest._replace(listed_at=now)), (ListRemaining(),)


def _have_ranks_ended(state: State, now: float) -> bool:
    killed = (rank for rank in state.ranks if rank.killed_at is not None)
    given_up = {rank.child for rank in killed if now >= (rank.killed_at or 0) + REAP_WAIT}
    # With no stop, those that have outlived their wrappers are like any other process that has.
    below = (rank for world in state.live_worlds.values() for rank in world.ranks if state.stop)
    if any(rank.alive and now < (rank.killed_at or now) + REAP_WAIT for rank in below):
        return False
    return all(child.reaped or index in given_up for index, child in enumerate(state.children))
