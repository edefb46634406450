"""The grace: when it began, its last tenth, and its end."""

from .. import other_nodes
from ..actions import Result
from ..state import RankState, State
from . import stops

BEFORE_LATE = 0.9
UNTAKEN = 4.0  # seconds that a rank gets to take a signal that would have ended it at once


def watch_closing(state: State, now: float) -> Result:
    """With no stop that binds, the grace runs while the ranks of all nodes end their groups."""
    if state.is_bound_to_end or state.phase != "running":
        return state, ()
    if not (state.closing and state.is_whole and other_nodes.are_closing(state)):
        return state._replace(closing_since=None), ()
    return (state._replace(closing_since=now) if state.closing_since is None else state), ()


def began(state: State) -> float | None:
    return state.stop.at if state.stop else state.closing_since


def grace(state: State) -> float:
    return state.stop.grace if state.stop else state.rules.settings.shutdown_timeout


def must_hurry(state: State, monotonic: float) -> bool:
    """Whether the sweep must not wait: for the user's sake, or as a scheduler's SIGKILL is near."""
    stop, has_limit = state.stop, state.is_cancelled and state.rules.limits.kill_wait is not None
    is_over = stop is not None and monotonic >= state.monotonic(stop.at + stop.grace)
    return state.impatient or (is_over and has_limit)


def late_point(state: State, otherwise: float = float("inf")) -> float:
    """From here on no proof is needed to free a rank. `otherwise` stands in for began()."""
    since = began(state)
    return (otherwise if since is None else since) + BEFORE_LATE * grace(state)


def late_for(state: State, rank: RankState) -> float:
    """In a world's own stop its peers may have had no signal, and so never give a proof."""
    if (since := _began_for(state, rank)) is None:
        return float("inf")
    sighting = rank.progress.sighting
    if sighting and sighting.entrance and rank.signalled_at and stops.is_unaware(state, rank):
        return since  # our exception is due in init_process_group, which so can no longer succeed
    is_held = state.stop and not state.stop.binds and stops.is_unaware(state, rank)
    return since + min(BEFORE_LATE * grace(state), UNTAKEN if is_held else float("inf"))


def _began_for(state: State, rank: RankState) -> float | None:
    if state.stop and not state.stop.binds:
        is_doomed = stops.has_had_a_fatal_signal(state, rank)
        return rank.signalled_at if is_doomed else state.closing_since
    return began(state)


def end_for(state: State, rank: RankState) -> float:
    if (since := _began_for(state, rank)) is None:
        return float("inf")
    # A short grace_period is for the peers, not for the failed rank's own exit.
    return since + max(grace(state), state.rules.settings.shutdown_timeout * rank.failed)
