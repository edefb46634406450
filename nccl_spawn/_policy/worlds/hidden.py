"""A rank's failure that its wrapper has hidden by exiting with 0, as at the end of a pipe.

It ends the other ranks and fails the job. But their wrappers may have more to do, such as to copy a
checkpoint, and torchrun lets them.
"""

from signal import SIGTERM

from .. import blame
from ..actions import Action, Result, Send
from ..state import RankState, State
from ..stop import stops


def _notice(job: State, world: State) -> State:
    if world.key or job.rules.watchdogs or world.is_failure_hidden:
        return world
    ended = (rank for rank in world.ranks if job.children[rank.child].reaped)
    return world._replace(is_failure_hidden=any(_has_failed(world, rank) for rank in ended))


def _has_failed(world: State, rank: RankState) -> bool:
    """Where every rank has had a signal of its own, as from `timeout`, the wrappers decide."""
    is_by_signal = any(cause.kind == "signal" for cause in world.causes)
    if is_by_signal and all(each.heard for each in world.ranks):
        return blame.is_own_error(rank.ended and rank.ended.failure)
    return bool(rank.death and (rank.death.code or blame.has_failed(world, rank)))


def stop_the_ranks(job: State, world: State, now: float) -> Result:
    world = _notice(job, world)
    if not world.is_failure_hidden or job.stop or job.failed_at is not None:
        return world, ()
    world, begun = stops.begin(world, "failure", SIGTERM, now)
    actions: list[Action] = [*begun]
    for index, rank in enumerate(world.ranks):
        has_had_it = rank.signalled_at is not None or SIGTERM in dict(rank.heard)
        if rank.answers and not (has_had_it or rank.ended or rank.progress.saving):
            world = world.with_rank(index, rank._replace(signalled_at=now))
            actions.append(Send(index, SIGTERM))
    return world, tuple(actions)


def fail_the_job(job: State, world: State, now: float) -> Result:
    is_last = world is job.worlds.get(job.worlds_made)
    is_over = job.failed_at is None and all(child.reaped for child in job.children)
    if is_last and is_over and _notice(job, world).is_failure_hidden:
        return stops.begin_if_due(job._replace(failed_at=now), now)
    return job, ()
