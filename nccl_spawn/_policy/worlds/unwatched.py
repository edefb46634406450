"""When to look for processes that have made a group without telling us. That is for words alone."""

from ..._system.sweep import Leftover
from ..actions import ListUnwatched, Result, SayUnwatched
from ..state import State


def next_look(state: State) -> float | None:
    """Ever more seldom, and not while the ranks of a whole world report to us."""
    is_seen = any(world.is_whole for world in state.live_worlds.values())
    is_moot = state.rules.watchdogs or state.rules.is_world or state.has_told_unwatched
    if is_moot or is_seen or state.phase != "running":
        return None
    last = max(state.looked_for_unwatched_at, state.placed_at)
    return last + min(max(0.5, (last - state.placed_at) / 4), 60)


def look(state: State, now: float) -> Result:
    if (at := next_look(state)) is None or now < at:
        return state, ()
    return state._replace(looked_for_unwatched_at=now), (ListUnwatched(),)


def on_found(state: State, processes: tuple[Leftover, ...]) -> Result:
    if state.has_told_unwatched or not processes:
        return state, ()
    return state._replace(has_told_unwatched=True), (SayUnwatched(processes),)
