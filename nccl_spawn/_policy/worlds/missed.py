"""The stop's signal, for ranks that we did not launch. Their launcher may be passing it on."""

from ..._system.signals import STOPS
from .. import blame
from ..actions import Action, Result, Send
from ..state import RankState, State
from ..stop import deadlines
from ..stop.delivery import OWN_COPY


def note_signals(world: State, now: float) -> Result:
    """Whoever has sent them."""
    for index, rank in enumerate(world.ranks if world.stop else ()):
        if rank.signalled_at is None and _has_had_one(world, rank, now):
            world = world.with_rank(index, rank._replace(signalled_at=now))
    return world, ()


def _has_had_one(world: State, rank: RankState, now: float) -> bool:
    assert world.stop is not None
    signums, since = {*STOPS, world.stop.signum}, world.stop.at - blame.SAME_SIGNAL
    has_heard = any(signum in signums and at >= since for signum, at in rank.heard)
    return has_heard or bool(rank.handled and blame.reached_at(world, rank) <= world.monotonic(now))


def send(job: State, world: State, now: float) -> Result:
    """Once nobody is left who could pass it on, or else in the last tenth of the grace."""
    actions: list[Action] = []
    for index, rank in enumerate(world.ranks if job.stop and not job.has_killed_all else ()):
        assert job.stop is not None
        if not rank.answers or rank.signalled_at is not None:
            continue
        child = job.ranks[rank.child]
        ended_at = max(child.died_at - job.frozen, job.stop.at)
        if now >= deadlines.late_point(job):
            world = world.with_rank(index, rank._replace(signalled_at=now))
            actions.append(Send(index, job.stop.signum))
        elif not (child.alive or rank.offered) and now >= ended_at + 2 * OWN_COPY:
            world = world.with_rank(index, rank._replace(offered=True))
            actions.append(Send(index, job.stop.signum, "rank, if cut off"))
    return world, tuple(actions)
