"""When a rank is aborted, when it is due to be killed, and when it may exit."""

from .._protocol.messages import Abort, Insist, Release
from .._system.signals import STOPS
from . import other_nodes
from .actions import Action, NameUnfinished, Result, Tell
from .state import RankState, State
from .waits import Stranding

AFTER_ABORT = 3.0


def enforce(state: State, now: float) -> Result:
    """In a stop, or while all ranks of all nodes are in teardown."""
    if state.phase != "running":
        return state, ()
    state = _watch_closing(state, now)
    since = state.stop.at if state.stop else state.closing_since
    if since is None:
        return state, ()
    stranding = Stranding(other_nodes.all_peers(state))
    ranks = list(state.ranks)
    actions: list[Action] = []
    for index, rank in enumerate(ranks):
        if not rank.alive or rank.killed_at is not None:
            continue
        stranded = stranding.backends_of(rank.progress)
        if bool(stranded) != (rank.stranded_since is not None):
            rank = rank._replace(stranded_since=now if stranded else None)
        abort_time, kill_time = _times(state, rank, since, stranded)
        if rank.overdue != (state.impatient or now >= kill_time):
            rank = rank._replace(overdue=not rank.overdue)
        if _holds_up_the_stop(state, rank, now):
            rank = rank._replace(insisted=True)
            actions.append(Tell(index, Insist()))
        if rank.overdue:
            pass
        elif rank.abort_at is None and now >= abort_time:
            rank = rank._replace(abort_at=now)
            actions.append(Tell(index, Abort()))
            if not state.stop and rank.progress.busy:
                actions.append(NameUnfinished(state.number(index)))
        elif not rank.cut and "gloo" in stranded and now >= _stranded_deadline(state, rank):
            rank = rank._replace(cut=True)
            actions.append(Tell(index, Abort(gloo_only=True)))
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


def _holds_up_the_stop(state: State, rank: RankState, now: float) -> bool:
    """It may be saving after a failure, or have caught the error and be working on in `except`."""
    stop = state.stop
    if not stop or stop.reason == "failure" or rank.insisted or rank.ended or not rank.unwinding:
        return False
    return now >= stop.at + stop.grace - min(AFTER_ABORT, stop.grace / 3)


def _stranded_deadline(state: State, rank: RankState) -> float:
    assert rank.stranded_since is not None
    return rank.stranded_since + state.rules.settings.abort_after


def _handles(rank: RankState, signum: int) -> bool:
    """A signal that we sent and never heard arrive went to native code: a handler, or sigwait."""
    unheard = rank.ready and rank.audible and signum in rank.expected
    return unheard or signum in rank.handlers | rank.handled or signum not in STOPS


def _times(state: State, rank: RankState, since: float, stranded: set[str]) -> tuple[float, float]:
    """When to abort the rank's communicators, and when to kill it."""
    stop, settings = state.stop, state.rules.settings
    grace = stop.grace if stop else settings.shutdown_timeout
    if rank.failed:  # a short grace_period is for the peers, not for the failed rank's own exit
        grace = max(grace, settings.shutdown_timeout)
    deadline = since + grace
    drained = since + max(grace / 3, settings.abort_after)
    deaf = stop and not (rank.taken or rank.ended or rank.cooperates or _handles(rank, stop.signum))
    if deaf and not rank.teardown:
        working_until = since if "nccl" in stranded else max(since, rank.busy_at)
        kill_time = deadline if rank.abort_at is None else rank.abort_at + AFTER_ABORT
        return min(working_until + settings.abort_after, drained), min(kill_time, deadline)
    abort_time = deadline - min(AFTER_ABORT, grace / 3)
    if "nccl" in stranded:
        abort_time = min(abort_time, _stranded_deadline(state, rank))
    elif stop and rank.teardown and rank.progress.busy:
        abort_time = min(abort_time, drained)
    return abort_time, deadline


def release(state: State, now: float) -> Result:
    """Let ranks exit once their peers no longer need their GPU memory or their store."""
    holding = [i for i, rank in enumerate(state.ranks) if rank.holds_nccl or rank.holds_store]
    if not holding or state.launching:
        return state, ()
    live = [rank for rank in state.ranks if rank.alive and rank.killed_at is None]
    store_free = state.stop is not None or all(rank.final for rank in live)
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
