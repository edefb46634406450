"""What a world takes over from its job, and the job from it.

A world's own stop, after a failure or another's signal, signals nobody and sets no deadline for a
rank that would have lived on without us. Those are for whoever has launched its ranks.
"""

from collections.abc import Callable
from signal import SIGINT, SIGTERM

from .. import blame, ending, other_nodes
from ..actions import Action, InWorld, Leave, Result
from ..events import Cleared, NodeSaid
from ..other_nodes import ANY
from ..outcome import Outcome
from ..state import NodeView, RankState, State
from ..stop import deadlines, stops
from . import outliving

_AFTER_WORK = 5.0  # until the last tenth of the grace, so that a short wait does not begin that


def within(state: State, number: int, decide: Callable[[State], Result]) -> Result:
    if (world := state.worlds.get(number)) is None or world.phase == "over":
        return state, ()
    world, actions = decide(world)
    return state.with_world(number, world), tuple(InWorld(number, each) for each in actions)


def forget_the_old(state: State) -> State:
    """The last is kept for the outcome, and the last of the job's own for its generation."""
    own = [number for number, world in state.worlds.items() if not world.key]
    kept = (state.worlds_made, *own[-1:])
    worlds = {n: each for n, each in state.worlds.items() if each.phase != "over" or n in kept}
    return state._replace(worlds=worlds)


def extend_grace(job: State, now: float) -> Result:
    """For as long as a rank works that the same signal would have left alive without us."""
    worlds = job.live_worlds.values()
    if not (job.stop and is_open_ended(job) and any(_works(w, r) for w in worlds for r in w.ranks)):
        return job, ()
    grace = max(job.stop.grace, (now + _AFTER_WORK - job.stop.at) / deadlines.BEFORE_LATE)
    return job._replace(stop=job.stop._replace(grace=grace)), ()


def is_open_ended(job: State) -> bool:
    causes = [(each.kind, each.text) for each in job.causes]
    is_ours_to_choose = not job.rules.has_grace and job.rules.limits.kill_wait is None
    return (
        (job.rules.wraps or job.rules.is_wrapped)
        and is_ours_to_choose
        and causes == [("signal", "")]
    )


def _works(world: State, rank: RankState) -> bool:
    survived = rank.handlers | rank.handled | {SIGINT}
    heard = {signum for signum, _ in rank.heard} | rank.handled
    lives_on = rank.signalled_at is not None and (rank.cooperates or heard <= survived)
    is_waiting = rank.progress.in_a_wait or (rank.progress.busy and rank.waiting_since is not None)
    is_stuck = stops.is_unaware(world, rank) and not rank.progress.saving
    return rank.answers and lives_on and not (rank.final or is_waiting or is_stuck)


def follow(job: State, world: State, now: float) -> Result:
    actions: list[Action] = []
    if job.stop:
        world, told = outliving.forget(world, job.stop.at)
        world, begun = stops.begin(world, job.stop.reason, job.stop.signum, now)
        causes = (*world.causes, *(each for each in job.causes if each not in world.causes))
        world = world._replace(stop=job.stop, causes=causes, interrupt=job.interrupt)
        world, actions = world._replace(impatient=job.impatient), [*told, *begun]
    for node in world.others:
        if (view := _view_of(job, node, world.generation)) != world.others[node]:
            world, begun = other_nodes.on_event(world, NodeSaid(node, view), now)
            actions += begun
    return world._replace(lost=job.lost if world.others else {}), tuple(actions)


def _view_of(job: State, number: int, generation: int) -> NodeView:
    """A node with no such world is not waited for, and nothing is known of its ranks."""
    node = job.others[number]
    is_current = node.stop or node.end or not job.stop  # else word of its world may be on its way
    has_passed = node.end or any(each > generation for each in node.worlds)
    absent = NodeView(steps=0, marked=ANY, pictured=ANY, end=Outcome() if has_passed else None)
    absent = absent._replace(still=node.still)
    return node.worlds.get(generation, absent if is_current else absent._replace(steps=None))


def stop_if_due(world: State, now: float) -> Result:
    """Another launcher's ranks may outlive a peer. Only its signal shows that they are to end."""
    if not world.key:
        is_due = world.failed_at is not None
    else:
        lost = (rank.died_at - world.frozen for rank in world.ranks if not rank.alive)
        since = min(lost, default=world.failed_at)
        heard = (at for rank in world.ranks for signum, at in rank.heard if signum == SIGTERM)
        is_due = since is not None and any(at >= since - blame.SAME_SIGNAL for at in heard)
    return stops.begin(world, "failure", SIGTERM, now) if is_due else (world, ())


def end_if_due(world: State, now: float) -> Result:
    """Node 0 judges for the others, so a world stays until they have ended too."""
    if world.phase == "running" and not any(rank.alive for rank in world.ranks):
        return ending.on_cleared(world, Cleared(), now), (Leave(),)
    if world.phase == "concluding" and not stops.awaited_nodes(world):
        return world._replace(phase="over"), ()
    return world, ()


def pass_up(job: State, world: State, now: float) -> Result:
    """A hang stops the job."""
    if world.stragglers:
        job = job._replace(stragglers=world.stragglers)
    if hang := next((each for each in world.causes if each.kind == "hang"), None):
        return stops.begin_for(job, hang, now)
    return job, ()
