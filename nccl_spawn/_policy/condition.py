"""A job's state in one word, for `nccl-jobs`. It is judged by this node's ranks."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from .._protocol.paces import Pace
from . import hangs
from .state import Occasion, State

STALLED_AFTER = 10.0
_STARTING_FOR = 30.0  # while there is no group, which may never come
_STILL_AFTER = 2.5  # two of a watchdog's beats


class Condition(NamedTuple):
    state: Literal["starting", "running", "moving", "stalled", "deadlocked", "stopping"]
    idle: float | None = None  # seconds since an operation last began or ended
    rate: float | None = None  # operations a second, of the busiest rank


def of(state: State, paces: Sequence[Pace], monotonic: float) -> Condition:
    now = monotonic - state.frozen
    if state.stop:
        return Condition("stopping")
    if state.phase == "preparing" or state.launching:
        return Condition("starting")
    moved_at = max((pace.moved_at for pace in paces), default=0.0)
    idle = max(0.0, monotonic - moved_at) if moved_at else None
    if state.vigil.deadlock:
        return Condition("deadlocked", idle)
    if all(map(hangs.is_gone, state.ranks)):
        return Condition("stopping")
    if idle is None:
        is_early = now < state.placed_at + _STARTING_FOR
        is_meeting = any(rank.joined or rank.spell for rank in state.ranks)
        return Condition("starting" if is_early or is_meeting else "running")
    if idle >= STALLED_AFTER:
        return Condition("stalled", idle)
    recent = (pace.rate for pace in paces if monotonic < pace.moved_at + STALLED_AFTER)
    return Condition("moving", idle, max(recent))


def picture_for(condition: Condition) -> Occasion:
    """A signal gets the stack of a rank that holds the GIL, but a job that moves is spared it."""
    return "glance" if condition.idle is not None and condition.idle < _STILL_AFTER else "visit"
