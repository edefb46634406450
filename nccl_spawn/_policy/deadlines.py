"""When a rank must be freed, when it is due to be killed, and when it may exit."""

from .._protocol.groups import Groups, of_backend
from .._protocol.messages import Insist, Release, Why
from . import force, hangs, other_nodes
from .actions import Action, Result, Tell
from .deafness import is_deaf
from .state import RankState, State
from .waits import Activity, Stranding

AFTER_ABORT = 3.0
LAST_CHANCE = 1.0


def enforce(state: State, now: float) -> Result:
    """In a stop, or while all ranks of all nodes are in teardown."""
    if state.phase != "running":
        return state, ()
    state = _watch_closing(state, now)
    since = state.stop.at if state.stop else state.closing_since
    if since is None:
        return state, ()
    peers = other_nodes.all_peers(state)
    stranding, activity = Stranding(peers), Activity.of(peers)
    if activity.used or activity.threads or activity.saving:
        state = state._replace(worked_at=now)
    if any(alive and stranding.gets_on(each) for alive, each, _ in peers):
        state = state._replace(got_on_at=now)
    scene = force.Scene(now, since, stranding, activity, state.worked_at)
    ranks = list(state.ranks)
    all_signalled = all(rank.signalled for rank in ranks)
    actions: list[Action] = []
    for index, rank in enumerate(ranks):
        if not rank.alive or rank.killed_at is not None:
            continue
        proven = hangs.proven_groups(state, index)
        stranded = (stranding.groups_of(rank.progress) | proven) - of_backend("gloo", activity.used)
        if bool(stranded) != (rank.stranded_since is not None):
            rank = rank._replace(stranded_since=now if stranded else None)
        if stranding.may_be_joined(rank.progress, activity):
            rank = rank._replace(joinable_at=now)
        if rank.overdue != (state.impatient or now >= _kill_time(state, rank, scene)):
            rank = rank._replace(overdue=not rank.overdue)
        if _holds_up_the_stop(state, rank, now):
            rank = rank._replace(insisted=True)
            actions.append(Tell(index, Insist()))
        why = _need(state, rank, scene, stranded)
        if not why and proven & stranded and rank.forced_at is None and all_signalled:
            why = Why("deadlocked")  # nothing can come of waiting
        if why and not rank.overdue:
            rank, cut = force.free(rank, why._replace(rank=state.number(index)), stranded, scene)
            actions += [Tell(index, cut)] if cut else []
        ranks[index] = rank
    return state._replace(ranks=tuple(ranks)), tuple(actions)


def _watch_closing(state: State, now: float) -> State:
    if state.stop:
        return state
    if state.closing and other_nodes.are_closing(state):
        return state._replace(closing_since=now) if state.closing_since is None else state
    if state.closing_since is None:
        return state
    ranks = tuple(rank._replace(overdue=False) for rank in state.ranks)
    return state._replace(closing_since=None, ranks=ranks)


def _margin(grace: float, at_work: bool) -> float:
    """The end of the grace that is kept for `finally`. Less, if it is taken from a save."""
    return min(LAST_CHANCE, grace / 10) if at_work else min(AFTER_ABORT, grace / 3)


def _holds_up_the_stop(state: State, rank: RankState, now: float) -> bool:
    """Its exception waits for a save, or for an `except` in which it may be working on."""
    stop, saving = state.stop, rank.progress.saving
    if not stop or rank.insisted or rank.ended:
        return False
    handling = rank.unwinding and stop.reason != "failure"
    return bool(saving or handling) and now >= stop.at + stop.grace - _margin(stop.grace, saving)


def grace_of(state: State, rank: RankState) -> float:
    timeout = state.rules.settings.shutdown_timeout
    grace = state.stop.grace if state.stop else timeout
    # A short grace_period is for the peers, not for the failed rank's own exit.
    return max(grace, timeout) if rank.failed else grace


def _need(state: State, rank: RankState, scene: force.Scene, stranded: Groups) -> Why | None:
    """Why the rank must be freed now, if it must."""
    now, since, activity = scene.now, scene.since, scene.activity
    grace, patience = grace_of(state, rank), state.rules.settings.abort_after
    drained = since + max(grace / 3, patience)
    at_work = state.stop is not None and (activity.mains or activity.threads or activity.saving)
    if now >= since + grace - _margin(grace, at_work):
        return Why("grace")
    if state.got_on_at is not None and now < min(state.got_on_at + patience, drained):
        return None
    if rank.joinable_at is not None and now < rank.joinable_at + force.SETTLE:
        return None
    if is_deaf(state, rank):
        working_until = since if of_backend("nccl", stranded) else max(since, rank.busy_at)
        return Why("deaf") if now >= min(working_until + patience, drained) else None
    if rank.stranded_since is not None and now >= rank.stranded_since + patience:
        return Why("stranded")
    if state.stop and rank.teardown and rank.progress.busy and now >= drained:
        return Why("draining")
    return None


def _kill_time(state: State, rank: RankState, scene: force.Scene) -> float:
    deadline = scene.since + grace_of(state, rank)
    if rank.spent_at is None or not is_deaf(state, rank) or not scene.is_quiet:
        return deadline
    return min(deadline, max(rank.spent_at, force.last_effect(rank)) + AFTER_ABORT)


def _may_use_store(state: State, rank: RankState, now: float) -> bool:
    """Its host leaves in time not to be killed, and at once if the peer merely waits for it."""
    if rank.final or not (stop := state.stop):
        return not rank.final
    progress = rank.progress
    makes_a_group = progress.waiting and progress.call.endswith("_group_helper")
    is_late = now >= stop.at + stop.grace - _margin(stop.grace, at_work=False)
    return not (makes_a_group or is_late or rank.spent_at is not None)


def release(state: State, now: float) -> Result:
    """Let ranks exit once their peers no longer need their GPU memory or their store."""
    holding = [i for i, rank in enumerate(state.ranks) if rank.holds_nccl or rank.holds_store]
    if not holding or state.launching:
        return state, ()
    live = [rank for rank in state.ranks if rank.alive and rank.killed_at is None]
    store_free = not any(_may_use_store(state, rank, now) for rank in live)
    gpu_free = state.stop is None or all(
        rank.aborted or (rank.progress.left and not rank.progress.busy) for rank in live
    )
    ranks, actions = list(state.ranks), []
    for index in holding:
        rank = ranks[index]
        if (store_free or not rank.holds_store) and (gpu_free or not rank.holds_nccl):
            ranks[index] = rank._replace(holds_nccl=False, holds_store=False)
            actions.append(Tell(index, Release()))
    return state._replace(ranks=tuple(ranks)), tuple(actions)
