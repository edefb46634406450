"""Frees a blocked rank: on proof that its wait can never end, or else late in the grace.

Gloo is cut one group at a time. NCCL can only be aborted in the whole job, by abort_round.py.

An abort can corrupt tensors, so it takes proof. Waits for a rank that is gone are ended first,
since a freed rank may yet come to a peer that waits for it. There is no proof for a wait in the
store, for another thread's read of the GPU, or in a group whose count we cannot trust.
"""

from collections.abc import Iterable

from ..._protocol.groups import GroupKey, of_backend
from ..._protocol.messages import Cut, Late, Why
from .. import other_nodes
from ..actions import Action, Result, Tell
from ..state import RankState, State
from ..waits import proof
from . import deadlines, peers


def on_proof(state: State, now: float) -> Result:
    waiting = [i for i, rank in enumerate(state.ranks) if _waits(state, rank, now)]
    if not waiting or deadlines.began(state) is None:
        return state, ()
    everyone = peers.of_job(state, now, bool(other_nodes.losses(state)))
    found = proof.prove(
        {each.rank: each.sighting for each in everyone},
        {each.rank for each in everyone if each.gone},
        {each.rank for each in everyone if each.is_still},
        in_stop=True,
    )
    # The abort spoils all work in flight, and raises in each rank that has any.
    may_abort = all(
        each.gone or (each.is_blocked and found.waits.get(each.rank, [None])[0])
        for each in everyone
        if each.busy
    )
    # A rank that has yet to take the signal may, once freed, come to its peers' clean-up.
    roots = found.roots(first={each.rank for each in everyone if each.is_unaware})
    actions: list[Action] = []
    for index in waiting:
        rank, number = state.ranks[index], state.number(index)
        main = found.waits.get(number, [None])[0]
        holds = [
            each
            for each in roots.get(number, ())
            if peers.has_waited(
                state, rank.waiting_since if each is main else rank.threads_wait_since, now
            )
            and (may_abort or each.operation.group.backend != "nccl")
        ]
        if holds:
            why = Why("stranded" if holds[0].is_final else "deadlocked", number)
            state, cuts = _free(state, index, (each.operation.group for each in holds), why, now)
            actions += cuts
    return state, tuple(actions)


def when_late(state: State, now: float) -> Result:
    actions: list[Action] = []
    for index, rank in enumerate(() if deadlines.began(state) is None else state.ranks):
        if now < deadlines.late_for(state, rank):
            continue
        # After a peer's failure, an error that is still in flight is most likely the cause.
        may_be_cause = rank.unwinding and state.stop and state.stop.reason == "failure"
        is_late = state.stop and now >= deadlines.late_point(state)
        if is_late and rank.answers and not (rank.told_late or rank.ended or may_be_cause):
            state = state.with_rank(index, rank._replace(told_late=True))
            actions.append(Tell(index, Late()))
        if _waits(state, rank, now):
            is_early = now < deadlines.late_point(state)
            why = Why("signal" if is_early else "grace", state.number(index))
            sighting = rank.progress.sighting
            groups = sighting.awaited_groups if sighting else frozenset()
            state, cuts = _free(state, index, groups, why, now)
            actions += cuts
    return state, tuple(actions)


def after_an_error(state: State, now: float) -> Result:
    """A rank that has raised and is ending its groups has given their work up.

    In a stop its peers first get their time to come.
    """
    is_due = not state.stop or (not state.stop.binds and now >= deadlines.late_point(state))
    for index, rank in enumerate(state.ranks if state.is_whole and is_due else ()):
        has_raised = rank.teardown and (rank.unwinding or rank.failed)
        if has_raised and rank.progress.busy and _waits(state, rank, now) and not rank.abort_at:
            why = Why("asked", state.number(index))
            state = state.with_rank(index, rank._replace(wants_abort=why))
    return state, ()


def _waits(state: State, rank: RankState, now: float) -> bool:
    if state.phase != "running" or not rank.answers or rank.overdue or rank.killed_at is not None:
        return False
    times = rank.waiting_since, rank.threads_wait_since
    return any(peers.has_waited(state, since, now) for since in times)


def _free(state: State, index: int, keys: Iterable[GroupKey], why: Why, now: float) -> Result:
    """With no keys, we cannot tell what it waits in."""
    rank, groups = state.ranks[index], frozenset(keys)
    busy, gloo = rank.progress.busy, of_backend("gloo", groups) - rank.cut
    is_on_gpu = of_backend("nccl", groups) or (busy and why.reason in ("grace", "signal"))
    # A rank that we do not know could be fed a wrong value, and would not hear of it.
    if (
        is_on_gpu
        and state.is_whole
        and (rank.abort_at is None or rank.abort_at < (deadlines.began(state) or 0))
    ):
        rank = rank._replace(wants_abort=rank.wants_abort or why, freed_at=now)
    # Making a group, or NCCL's communicator, waits in the store.
    in_store = not busy and all(key.backend != "gloo" for key in groups) and not rank.cut_off
    if in_store and not groups and rank.progress.sighting:
        gloo = of_backend("gloo", rank.progress.sighting.counts) - rank.cut
    if not gloo and not in_store:
        return state.with_rank(index, rank), ()
    rank = rank._replace(cut=rank.cut | gloo, cut_off=rank.cut_off or in_store, freed_at=now)
    return state.with_rank(index, rank), (Tell(index, Cut(gloo, why, in_store)),)
