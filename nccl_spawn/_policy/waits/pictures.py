"""Takes a picture of the ranks, before a timeout or a hang stops them, a kill, or when asked.

One is taken at a time, and whatever asks meanwhile shares it. So a kill waits no longer than
0.4 s, however often a user asks. Any other picture is of the whole job, and waits for the other
nodes' parts too.
"""

from ..._protocol import frames
from ..._protocol.messages import Inspect, Stack
from ..._protocol.writers import is_in_a_save
from ..actions import Action, AskWorkers, Dump, ReadDump, ReadWorkers, Result, Sample, Show, Tell
from ..events import Measured, Sampled, WorkersSeen
from ..outcome import Cause
from ..state import Inspection, Occasion, RankView, State
from ..stop import stops
from . import hangs, rank_views, standstill
from .verdicts import Hang

ANSWER_WAIT = 0.25
DUMP_WAIT = 0.1
SAMPLE_WAIT = 1.0  # in a stall, between two readings of the ranks' CPU time
NODES_WAIT = 1.0
_ON_OFFER = 3.0  # our part of another node's picture. It makes all our news larger meanwhile
# A stall may be a healthy job, which gets no signal from us.
_STALLS = {"stall", "standstill", "stall elsewhere"}
_GENTLE = {*_STALLS, "glance"}
_VISITS = {"visit", "glance"}
_ELSEWHERE = {"elsewhere", "stall elsewhere"}


def take(state: State, occasion: Occasion, now: float) -> Result:
    running = state.inspection
    occasions = frozenset([occasion, *(running.occasions if running else ())])
    if occasion != "kill" and occasion not in _ELSEWHERE and not (running and running.number):
        number = 1 + max([state.picture.wanted, *(view.wanted for view in state.others.values())])
    else:
        number = running.number if running else 0
    if number:
        gentle = occasions <= _GENTLE
        state = state._replace(picture=state.picture._replace(wanted=number, gentle=gentle))
    if running:
        return state._replace(inspection=running._replace(occasions=occasions, number=number)), ()
    # One that still owes an answer is not asked again: the questions would fill its channel.
    asked = {index for index in _answering(state) if not state.ranks[index].asked}
    ranks = (r._replace(asked=True) if i in asked else r for i, r in enumerate(state.ranks))
    state = state._replace(ranks=tuple(ranks), inspection=Inspection(occasions, now, {}, number))
    actions: list[Action] = [Tell(index, Inspect()) for index in sorted(asked)]
    if occasion in _STALLS:
        actions += [*map(Sample, _answering(state)), AskWorkers(tuple(_answering(state)), False)]
    return state, tuple(actions)


def add(state: State, index: int, stack: Stack) -> State:
    if state.stop and is_in_a_save(stack.frames):
        state = state.with_rank(index, state.ranks[index]._replace(seen_saving=True))
    if running := state.inspection:
        return state._replace(inspection=running._replace(stacks={**running.stacks, index: stack}))
    return state


def on_event(state: State, event: Sampled | WorkersSeen | Measured, now: float) -> State:
    if isinstance(event, Measured):
        return standstill.on_measured(state, event, now)
    if (running := state.inspection) is None:
        return state
    if isinstance(event, WorkersSeen):
        running = running._replace(workers=event.workers)
    else:
        samples = (*running.samples.get(event.rank, ()), (now, event.use))
        running = running._replace(samples={**running.samples, event.rank: samples})
    return state._replace(inspection=running)


def advance(state: State, now: float) -> Result:
    state, has_stalled = hangs.take_stalls(state, now)
    state, stands_still = standstill.take_if_due(state)
    actions: list[Action] = []
    for occasion in _occasions(state, has_stalled, stands_still, now):
        state, questions = take(state, occasion, now)
        actions += questions
    if now >= (offer_ends(state) or float("inf")):
        state = state._replace(picture=state.picture._replace(views=()))
    state, more = _advance(state, now)
    return state, (*actions, *more)


def offer_ends(state: State) -> float | None:
    return state.picture.at + _ON_OFFER if state.picture.views else None


def _occasions(state: State, has_stalled: bool, stands_still: bool, now: float) -> list[Occasion]:
    askers = [view for view in state.others.values() if view.wanted > state.picture.served]
    due: dict[Occasion, object] = {
        "kill": _doomed(state),
        "timeout": _has_timed_out(state, now),
        "deadlock": hangs.untold_deadlock(state),
        "hang": hangs.is_past_hang_timeout(state, now),
        "stall": has_stalled,
        "standstill": stands_still,
        "elsewhere": any(not view.gentle for view in askers),
        "stall elsewhere": any(view.gentle for view in askers),
    }
    return [occasion for occasion, is_due in due.items() if is_due]


def _doomed(state: State) -> list[int]:
    ranks = enumerate(state.ranks)
    return [i for i, rank in ranks if rank.overdue and rank.alive and not rank.shown]


def _has_timed_out(state: State, now: float) -> bool:
    is_due = stops.is_past_timeout(state, now) and stops.is_working(state)
    return is_due and not state.is_bound_to_end


def _answering(state: State) -> list[int]:
    return [i for i, rank in enumerate(state.ranks) if rank.answers]


def _advance(state: State, now: float) -> Result:
    running = state.inspection
    if running is None:
        return state, ()
    silent = [index for index in _answering(state) if index not in running.stacks]
    is_gentle, waited = running.occasions <= _GENTLE, now - running.began
    actions: list[Action] = []
    if running.stage == "asking" and is_gentle:
        samples = not _STALLS.isdisjoint(running.occasions)
        if waited >= (SAMPLE_WAIT if samples else ANSWER_WAIT * bool(silent)):
            running = running._replace(stage="reading", silent=frozenset(silent))
            actions += [*map(Sample, _answering(state)), ReadWorkers()] * samples
    elif running.stage == "asking" and (not silent or waited >= ANSWER_WAIT):
        # faulthandler needs no GIL. It is the second choice, as it can crash a busy thread.
        running = running._replace(stage="dumping", silent=frozenset(silent), began=now)
        actions += map(Dump, silent)
        actions += [AskWorkers(asked, True)] if (asked := _with_workers(running)) else []
        running = running if actions else running._replace(stage="reading")
    elif running.stage == "dumping" and waited >= DUMP_WAIT:
        running = running._replace(stage="reading")
        actions += [*map(ReadDump, silent), ReadWorkers()]
    state = state._replace(inspection=running)
    # A stop or a kill may follow, so a world's stacks come first.
    is_early = any(world.inspection for world in state.live_worlds.values())
    if actions or is_early or running.stage in ("asking", "dumping"):
        return state, tuple(actions)
    return _complete(state, running, now)


def _with_workers(running: Inspection) -> tuple[int, ...]:
    """The ranks that may be waiting for theirs."""
    stacks = {} if "kill" in running.occasions else running.stacks
    return tuple(i for i, stack in stacks.items() if frames.may_await_a_worker(stack.frames))


def _complete(state: State, running: Inspection, now: float) -> Result:
    wanted = max([running.number, *(view.wanted for view in state.others.values())])
    if running.stage == "reading":
        running = running._replace(stage="gathering", began=now)
    if wanted > state.picture.served:
        own = rank_views.own(state, running, now) if state.others else ()
        state = state._replace(picture=state.picture._replace(served=wanted, views=own, at=now))
    nodes = () if "kill" in running.occasions else stops.awaited_nodes(state)
    is_whole = all(state.others[node].pictured >= running.number for node in nodes)
    if not is_whole and now < running.began + NODES_WAIT + SAMPLE_WAIT * state.picture.gentle:
        return state._replace(inspection=running), ()
    visit = () if _VISITS.isdisjoint(running.occasions) else (_for_visitors(state, running, now),)
    state, actions = _show(state._replace(inspection=None), running, now)
    return state, (*actions, *visit)


def _of_whole_job(state: State, taken: Inspection, now: float) -> tuple[RankView, ...]:
    seen = *rank_views.own(state, taken, now), *rank_views.of_others(state, taken.number)
    return tuple(sorted(seen, key=lambda each: each.standing.rank))


def _for_visitors(state: State, taken: Inspection, now: float) -> Show:
    seen = _of_whole_job(state, taken, now)
    is_proven = bool(state.watch.deadlock) and not state.stop
    return Show("visit", seen, rank_views.hang_in(seen, is_proven))


def _occasion(state: State, taken: Inspection, now: float) -> Occasion | None:
    """The weightiest of those that still hold."""
    # Our signal for a silent rank's stack may be what has ended its call.
    is_cut_short = taken.silent and not state.is_bound_to_end
    holds: dict[Occasion, object] = {
        "kill": _doomed(state),
        "timeout": _has_timed_out(state, now),
        "deadlock": hangs.untold_deadlock(state),
        "hang": hangs.is_past_hang_timeout(state, now) or is_cut_short,
        "asked": True,
        "standstill": standstill.holds(state),
        "stall": not state.stop and not state.watch.deadlock,
    }
    if state.stop and state.stop.reason == "remote":  # that node saw the same, a moment sooner
        holds |= dict.fromkeys(("timeout", "deadlock", "hang"), True)
    return next((each for each in holds if holds[each] and each in taken.occasions), None)


def _show(state: State, taken: Inspection, now: float) -> Result:
    if (occasion := _occasion(state, taken, now)) is None:
        return state, ()
    seen = (rank_views.own if occasion == "kill" else _of_whole_job)(state, taken, now)
    is_current = not state.stop or occasion in ("timeout", "deadlock", "hang")
    proven = state.watch.deadlock if is_current else None
    hang = rank_views.hang_in(seen, bool(proven))
    if occasion == "stall":
        return _show_stalls(state, seen, hang)
    if occasion == "standstill":
        return _show_standstill(state, seen, hang)
    if proven:  # the picture has the longer times, and the history
        hang = proven._replace(out_of_step=hang.out_of_step) if occasion == "deadlock" else hang
        state = state._replace(watch=state.watch._replace(told=(proven.wait_numbers, proven.gone)))
    is_news = any(not each.end for each in seen) and not state.is_shown_by_worlds
    actions: list[Action] = [Show(occasion, seen, hang)] * is_news
    if occasion == "asked" or (occasion == "deadlock" and not state.rules.settings.hang_timeout):
        return state, tuple(actions)  # a job that goes on will end somewhere else
    ranks = [
        rank._replace(
            last_seen=stack.frames if (stack := taken.stacks.get(index)) else (),
            shown=rank.overdue,
        )
        for index, rank in enumerate(state.ranks)
    ]
    pairs = zip(state.ranks, ranks, strict=True)
    state = state._replace(ranks=tuple(new if old.alive else old for old, new in pairs))
    if not state.is_bound_to_end and (occasion != "kill" or _has_timed_out(state, now)):
        is_hang = occasion in ("deadlock", "hang")
        cause = Cause("hang", rank=hang.culprit, hang=hang) if is_hang else Cause("timeout")
        state, begun = stops.begin_for(state, cause, now)
        actions += begun
    return state, tuple(actions)


def _show_standstill(state: State, seen: tuple[RankView, ...], hang: Hang) -> Result:
    places = frozenset(frames.where(each.stack.frames) for each in seen if each.stack)
    if any(each.stack and each.stack.is_transferring for each in seen):
        return state._replace(stillness=state.stillness._replace(since=None, pictures=0)), ()
    if places in state.stillness.told:
        return state, ()
    state = state._replace(
        stillness=state.stillness._replace(told=state.stillness.told | {places}),
        watch=state.watch._replace(stalls=state.watch.stalls | places),
    )
    return state, (Show("standstill", seen, hang),)


def _show_stalls(state: State, seen: tuple[RankView, ...], hang: Hang) -> Result:
    all_waits = (*hang.waits, *rank_views.unexplained(seen, hang))
    long = (w for w in all_waits if w.blocked and w.where not in state.watch.stalls)
    own = {
        state.number(i)
        for i, rank in enumerate(state.ranks)
        if rank.wait_number == rank.stalled_wait
    }
    waits = tuple(wait for wait in long if wait.seconds and not own.isdisjoint(wait.ranks))
    if not waits:
        return state, ()
    stalls = state.watch.stalls.union(wait.where for wait in waits)
    state = state._replace(watch=state.watch._replace(stalls=stalls))
    return state, (Show("stall", seen, hang._replace(waits=waits)),)
