"""Every decision about a job, as one pure function from (state, event, time) to (state, actions).

There is no clock, signal or process here, so a race is tested as a list of events. Events only
record what happened. Deadlines are acted on at a Tick. docs/stopping.md has the rule.
"""

from collections.abc import Callable, Iterable
from functools import partial
from signal import SIGINT

from .._protocol.messages import Watch
from .._system.signals import PASSED, SHOW, STOPS
from . import ending, other_nodes, rank_news
from . import events as e
from .actions import Action, Result, Tell
from .state import Child, NodeView, RankState, State
from .stop import abort_round, deadlines, delivery, freeing, kills, levelling, remaining, stops
from .waits import hangs, pictures, standstill, stragglers
from .worlds import admission, following, missed, outliving, unwatched

TICK = 0.02
_LONGEST_NAP = 0.5  # before a deadline. A freeze is noticed only as a nap that ran over
_STALL_NAP = 3.0  # where that deadline stops nothing

Decision = Callable[[State, float], Result]
# For a job and a world alike.
_FOR_THE_RANKS: tuple[Decision, ...] = (
    deadlines.watch_closing,
    kills.mark_overdue,
    levelling.tell,
    freeing.on_proof,
    freeing.when_late,
    freeing.after_an_error,
    abort_round.advance,
    hangs.look,
    hangs.judge,
    standstill.look,
    stragglers.judge,
    pictures.advance,
    kills.carry_out,
    kills.release,
)
_FIRST: tuple[Decision, ...] = (
    stops.begin_if_due,
    following.extend_grace,
    kills.kill_if_asked,
    other_nodes.agree_on_last_step,  # first, as the signal can end a step
)
_THEN_IN_A_JOB: tuple[Decision, ...] = (
    delivery.pass_signals,
    delivery.send_the_stop,
    *_FOR_THE_RANKS,
    unwatched.look,
    remaining.sweep_if_due,
    other_nodes.agree_on_last_step,  # and before a sweep, during which there is no tick
    other_nodes.share,
    stops.notice_if_slow,
    stops.notice_the_rest,
    ending.finish_if_due,
)
_THEN_IN_A_WORLD: tuple[Decision, ...] = (
    missed.note_signals,
    *_FOR_THE_RANKS,
    outliving.end_the_stop,
    following.end_if_due,
    other_nodes.share,
    stops.notice_if_slow,
)


def step(state: State, event: e.Event, monotonic: float) -> Result:
    """Return the next state and the actions that the caller must carry out, in order."""
    now = monotonic - state.frozen
    match event:
        case e.Tick():
            return _tick(state, now)
        case e.Frozen(seconds):
            worlds = {n: step(each, event, monotonic)[0] for n, each in state.worlds.items()}
            return state._replace(frozen=state.frozen + seconds, worlds=worlds), ()
        case e.Signalled() | e.StopAsked() | e.PictureAsked() | e.Halt():
            return _on_request(state, event, now)
        case e.Joining(active, grace_period):
            since = now if active else None
            return state._replace(joining_since=since, grace_period=grace_period), ()
        case e.Placed():
            return _on_placed(state, event, now), ()
        case e.Launched(pid):
            return _on_launched(state, pid)
        case e.Said() | e.Exited() | e.Dumped():
            return rank_news.on_event(state, event, now)
        case e.Sampled() | e.WorkersSeen() | e.Measured():
            return pictures.on_event(state, event, now), ()
        case e.Counted(steps):
            return (state._replace(steps=steps) if state.steps is None else state), ()
        case e.Remaining(processes):
            return remaining.on_listed(state, processes), ()
        case e.Cleared():
            return ending.on_cleared(state, event, now), ()
        case e.NodeSaid() | e.NodeLost() | e.NodeWaits():
            return other_nodes.on_event(state, event, now)
        case e.Knocked() | e.Unwatched() | e.InWorld():
            return _about_worlds(state, event, monotonic)


def _about_worlds(
    state: State, event: e.Knocked | e.Unwatched | e.InWorld, monotonic: float
) -> Result:
    if isinstance(event, e.Knocked):
        return admission.on_knock(state, event, monotonic - state.frozen)
    if isinstance(event, e.Unwatched):
        return unwatched.on_found(state, event.processes)
    decisions: list[Decision] = [
        lambda world, now: outliving.before(world, event.event, now),
        lambda world, _: step(world, event.event, monotonic),
    ]
    decide = partial(_decide, decisions=decisions)
    return _in_world(event.world, decide, state, monotonic - state.frozen)


def _on_request(
    state: State, asked: e.Signalled | e.StopAsked | e.PictureAsked | e.Halt, now: float
) -> Result:
    """A signal that is no stop may be for a world: for its picture, or for its debugger."""
    if isinstance(asked, e.Halt):
        return stops.on_halt(state, asked, now)
    decisions = [
        partial(_in_world, n, lambda w, now: delivery.on_request(w, asked, now))
        for n, world in state.live_worlds.items()
        if _is_for(world, asked)
    ]
    return _decide(state, now, [*decisions, lambda job, now: delivery.on_request(job, asked, now)])


def _is_for(world: State, asked: e.Event) -> bool:
    signum = asked.signum if isinstance(asked, e.Signalled) else None
    return signum == SHOW or (signum == SIGINT and not delivery.is_stop(world, signum))


def patience(state: State, monotonic: float) -> float | None:
    """How long the loop may sleep if nothing happens. None: for ever."""
    worlds = (world for world in state.worlds.values() if world.phase != "over")
    naps = (_patience(each, monotonic) for each in (state, *worlds))
    return min((each for each in naps if each is not None), default=None)


def _patience(state: State, monotonic: float) -> float | None:
    held_failure = state.failed_at is not None and state.joining_since is not None
    closing = state.closing_since is not None and state.phase == "running"
    marking = state.round.stage != "begun" and state.phase == "running"
    if state.rest and state.phase == "running" and not state.inspection:
        return remaining.LOOK_EVERY
    if state.stop or state.passing or state.inspection or held_failure or closing or marking:
        return TICK
    now, settings = monotonic - state.frozen, state.rules.settings
    timeout = settings.timeout and state.started + settings.timeout
    times = timeout, hangs.next_deadline(state, now), pictures.offer_ends(state)
    looks = unwatched.next_look(state), standstill.next_look(state)
    naps = [max(TICK, at - now) for at in (*times, *looks) if at is not None]
    longest = _LONGEST_NAP if settings.timeout or settings.hang_timeout else _STALL_NAP
    return min(*naps, longest) if naps else None


def _tick(state: State, now: float) -> Result:
    state = following.forget_the_old(state) if state.worlds else state
    worlds = (partial(_tick_world, number) for number in state.worlds)
    return _decide(state, now, (*_FIRST, *worlds, *_THEN_IN_A_JOB))


def _tick_world(number: int, job: State, now: float) -> Result:
    first: list[Decision] = [partial(following.follow, job), following.stop_if_due, *_FIRST]
    decisions: list[Decision] = [*first, *_THEN_IN_A_WORLD, partial(missed.send, job)]
    job, within = _in_world(number, partial(_decide, decisions=decisions), job, now)
    job, passed_up = following.pass_up(job, job.worlds[number], now)
    return job, (*within, *passed_up)


def _in_world(number: int, decide: Decision, job: State, now: float) -> Result:
    return following.within(job, number, lambda world: decide(world, now))


def _decide(state: State, now: float, decisions: Iterable[Decision]) -> Result:
    actions: list[Action] = []
    for decide in decisions:
        state, more = decide(state, now)
        actions += more
    return state, tuple(actions)


def _on_placed(state: State, placed: e.Placed, now: float) -> State:
    return state._replace(
        phase="running",
        placed_at=now,
        first_rank=placed.first_rank,
        size=placed.size or state.rules.nprocs,
        node=placed.node,
        others={node: NodeView() for node in range(placed.nodes) if node != placed.node},
        restarts=placed.restarts,
        speaker=placed.speaker,
    )


def _on_launched(state: State, pid: int) -> Result:
    rank = RankState(pid, len(state.children))
    if not state.rules.watchdogs:  # it tells us nothing, so assume that it handles signals itself
        rank = rank._replace(mute=True, handlers=frozenset((*STOPS, *PASSED)))
    # A stop may have begun, and the other ranks gone, while this one was being started.
    late = (Tell(len(state.ranks), Watch()),) if state.stop else ()
    children, ranks = (*state.children, Child(pid)), (*state.ranks, rank)
    return state._replace(children=children, ranks=ranks, phase="running"), late
