"""When a rank is killed, and when one that holds on for its peers may exit."""

from signal import SIGKILL

from ..._protocol.messages import Release
from ..actions import Action, Kill, KillTheRest, Result, Tell
from ..state import RankState, State
from . import deadlines, stops


def mark_overdue(state: State, now: float) -> Result:
    """Its stack is shown first: see pictures.py."""
    for index, rank in enumerate(state.ranks if state.phase == "running" else ()):
        is_due = _is_over(state, rank, now) or _would_be_dead(state, rank, now)
        if rank.alive and rank.killed_at is None and rank.overdue != is_due:
            state = state.with_rank(index, rank._replace(overdue=is_due, shown=False))
    return state, ()


def _is_over(state: State, rank: RankState, now: float) -> bool:
    return state.impatient or now >= deadlines.end_for(state, rank)


def _would_be_dead(state: State, rank: RankState, now: float) -> bool:
    """Under torch's launchers the signal would have ended it, and we can do no better."""
    if rank.signalled_at is None or not stops.has_had_a_fatal_signal(state, rank):
        return False
    progress = rank.progress
    can_be_freed = (
        state.is_whole if progress.busy else (progress.in_a_wait and rank.freed_at is None)
    )
    is_late = now >= max(rank.signalled_at, rank.freed_at or 0) + deadlines.UNTAKEN
    is_saving = progress.saving or rank.seen_saving
    return is_late and stops.is_unaware(state, rank) and not (can_be_freed or is_saving)


def carry_out(state: State, now: float) -> Result:
    actions: list[Action] = []
    for index, rank in enumerate(state.ranks):
        if rank.overdue and rank.shown and rank.alive and rank.killed_at is None:
            state = state.with_rank(index, rank._replace(killed_at=now))
            actions.append(Kill(index, _is_over(state, rank, now) and not state.rules.is_world))
    return state, tuple(actions)


def kill_if_asked(state: State, now: float) -> Result:
    """No signal and no picture comes first: a save that began meanwhile would only be cut."""
    signums = (state.stop and state.stop.signum, *(view.stop for view in state.others.values()))
    if SIGKILL not in signums or state.phase != "running" or state.has_killed_all:
        return state, ()
    doomed = [i for i, rank in enumerate(state.ranks) if rank.alive and rank.killed_at is None]
    for index in doomed:
        state = state.with_rank(index, state.ranks[index]._replace(killed_at=now))
    return state._replace(has_killed_all=True), (KillTheRest(), *map(Kill, doomed))


def release(state: State, now: float) -> Result:
    """Let ranks exit once their peers no longer need their GPU memory or their store."""
    holding = [i for i, rank in enumerate(state.ranks) if rank.holds_nccl or rank.holds_store]
    if not holding or state.launching:
        return state, ()
    live = [rank for rank in state.ranks if rank.alive and rank.killed_at is None]
    if state.stop and now >= deadlines.late_point(state):  # so as not to be killed for them
        # In a world's own stop, only this exit may get the peers a signal.
        live = [r for r in live if r.progress.busy and not r.aborted and state.stop.binds]
    store_free = all(rank.final for rank in live)
    gpu_free = state.stop is None or all(
        rank.aborted or ((rank.left or rank.final) and not rank.progress.busy) for rank in live
    )
    actions: list[Action] = []
    for index in holding:
        rank = state.ranks[index]
        if (store_free or not rank.holds_store) and (gpu_free or not rank.holds_nccl):
            state = state.with_rank(index, rank._replace(holds_nccl=False, holds_store=False))
            actions.append(Tell(index, Release()))
    return state, tuple(actions)
