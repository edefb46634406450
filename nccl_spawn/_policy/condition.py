"""A job's state in one word, for `nccl-jobs`. It is judged by this node's ranks."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .._protocol.paces import Pace
from . import other_nodes
from .state import Occasion, State
from .stop import stops
from .waits import hangs

STALLED_AFTER = 10.0
_STARTING_FOR = 30.0  # while there is no group, which may never come
_BEAT = 1.25  # of a watchdog, and a little more
_STILL_AFTER = 2 * _BEAT


class Condition(NamedTuple):
    state: Literal["starting", "running", "moving", "stalled", "deadlocked", "stopping"]
    idle: float | None = None  # seconds since an operation last began or ended
    rate: float | None = None  # operations a second, of the busiest rank


def foremost(job: State) -> tuple[int | None, State]:
    """The world that stands for the job, if one does: a deadlocked one, or else the newest."""
    if not job.is_shown_by_worlds:
        return None, job
    return max(job.live_worlds.items(), key=lambda pair: (bool(pair[1].watch.deadlock), pair[0]))


def of(state: State, paces: Sequence[Pace], monotonic: float) -> Condition:
    now = monotonic - state.frozen
    if state.stop:
        return Condition("starting" if _will_restart(state) else "stopping")
    if state.phase == "preparing" or state.launching:
        return Condition("starting")
    moved_at = max((pace.moved_at for pace in paces), default=0.0)
    idle = max(0.0, monotonic - moved_at) if moved_at else None
    if state.watch.deadlock:
        return Condition("deadlocked", idle)
    if all(map(hangs.is_gone, state.ranks)):
        return Condition("stopping" if other_nodes.are_closing(state) else "running")
    if idle is None:
        is_early = now < state.placed_at + _STARTING_FOR
        is_meeting = any(rank.joined or rank.wait_number for rank in state.ranks)
        return Condition("starting" if is_early or is_meeting else "running")
    if idle >= STALLED_AFTER:
        return Condition("stalled", idle)
    return Condition("moving", idle, max(_rate(pace, monotonic) for pace in paces))


def _will_restart(state: State) -> bool:
    is_wanted = state.stop is not None and state.stop.reason in ("failure", "hang")
    return (
        is_wanted and state.restarts < state.rules.max_restarts and not stops.is_interrupted(state)
    )


def _rate(pace: Pace, monotonic: float) -> float:
    """A rank writes its pace only when it moves, so an old one fades."""
    late = max(0.0, monotonic - pace.moved_at - _BEAT)
    return pace.rate * max(0.0, 1 - late / (STALLED_AFTER - _BEAT))


def picture_for(condition: Condition) -> Occasion:
    """A signal gets the stack of a rank that holds the GIL, but a job that moves is spared it."""
    return "glance" if condition.idle is not None and condition.idle < _STILL_AFTER else "visit"
