"""What a signal means, and who gets it when."""

from signal import SIGINT, SIGKILL, SIGTERM
from typing import Literal

from ..._system.signals import PASSED, SHOW, STOPS
from ..actions import Action, OfferCtrlC, Result, Send
from ..blame import SAME_SIGNAL, is_blamed
from ..events import PictureAsked, Signalled, StopAsked
from ..outcome import Cause
from ..state import Limits, RankState, State
from ..waits import pictures
from . import stops

OWN_COPY = 0.1  # how long a scheduler that signals every pid gets to reach a rank before we do


def is_stop(state: State, signum: int) -> bool:
    """Whether this signal, sent to the launcher now, stops the job."""
    if signum == SIGINT and any(map(_at_debugger, (state, *state.live_worlds.values()))):
        return False
    is_too_early = state.rules.requeues and state.phase == "preparing"  # for ranks to hear of it
    return (
        signum in STOPS or signum in state.rules.extra_stops or (signum in PASSED and is_too_early)
    )


def _at_debugger(state: State) -> list[int]:
    """The ranks whose debugger has the next Ctrl-C."""
    ranks = () if state.stop else state.ranks
    return [index for index, rank in enumerate(ranks) if rank.alive and rank.debugging]


def _on_signal(state: State, signum: int, source: str, now: float) -> Result:
    if signum == SHOW:
        return pictures.take(state, "asked", now)
    if source == "relay":
        state = state._replace(from_terminal=state.from_terminal | {signum})
        if signum == SIGTERM:  # whether that stops the job is for the caller's handler to say
            return state, ()
    if signum in PASSED and not is_stop(state, signum):
        passing = (*state.passing, (signum, now)) if state.phase == "running" else ()
        return state._replace(passing=passing, passed=state.passed | {signum}), ()
    if not is_stop(state, signum):
        last = state.debugger_interrupt
        if last and source != last[0] and now - last[1] <= SAME_SIGNAL:
            return state, ()
        state = state._replace(debugger_interrupt=(source, now))
        return state, tuple(Send(index, signum) for index in _at_debugger(state))
    if signum == SIGINT:
        if state.interrupt is None:
            state = state._replace(interrupt=(source, now))
        elif source == state.interrupt[0] and now - state.interrupt[1] > SAME_SIGNAL:
            state = state._replace(impatient=True)
    if signum in STOPS:
        state = _cancelled(state, signum, now)
    return stops.begin_for(state, Cause("signal", signum=signum), now)


def _cancelled(state: State, signum: int, now: float) -> State:
    """A stop that is under way has no more time than this signal leaves it."""
    if (stop := state.stop) and state.rules.limits != Limits():
        left = now - stop.at + stops.grace_for(state, signum, now)
        state = state._replace(stop=stop._replace(grace=min(stop.grace, left)))
    return state._replace(is_cancelled=True)


def on_request(state: State, asked: Signalled | StopAsked | PictureAsked, now: float) -> Result:
    if isinstance(asked, Signalled):
        return _on_signal(state, asked.signum, asked.source, now)
    if isinstance(asked, PictureAsked):
        return pictures.take(state, asked.occasion, now)
    signum = SIGKILL if asked.at_once else SIGTERM
    state, begun = stops.begin_for(
        _cancelled(state, SIGTERM, now),
        Cause("signal", signum=signum, text=", from nccl-jobs"),
        now,
    )
    if asked.at_once and state.stop:  # the other nodes learn of it by the stop's signal
        state = state._replace(stop=state.stop._replace(signum=SIGKILL))
    return state, begun


def _has_had(rank: RankState, signum: int, at: float) -> bool:
    return any(each == signum and when >= at - SAME_SIGNAL for each, when in rank.heard)


def _expecting(rank: RankState, signum: int) -> RankState:
    return rank._replace(expected=(*rank.expected[-8:], signum))


def pass_signals(state: State, now: float) -> Result:
    """Those that are no stop."""
    due = [each for each in state.passing if now >= each[1] + OWN_COPY]
    if state.launching or not due:
        return state, ()
    actions = []
    for signum, at in due:
        for index, rank in enumerate(state.ranks):
            if rank.alive and not rank.final and not _has_had(rank, signum, at):
                state = state.with_rank(index, _expecting(rank, signum))
                actions.append(Send(index, signum))
    return state._replace(passing=state.passing[len(due) :]), tuple(actions)


def send_the_stop(state: State, now: float) -> Result:
    stop = state.stop
    if not stop or state.phase != "running" or state.has_killed_all:
        return state, ()
    if any(world.stop != stop for world in state.live_worlds.values()):  # its steps come first
        return state, ()
    # Our own handler acts only once, so only the user's needs sparing a second copy.
    is_handled = bool(state.others) or any(stop.signum in rank.handlers for rank in state.ranks)
    if stop.reason in ("signal", "remote") and is_handled and now < stop.at + OWN_COPY:
        return state, ()
    below = [r for world in state.live_worlds.values() for r in world.ranks if r.answers]
    but = frozenset(rank.pid for rank in below if rank.signalled_at is not None)
    if state.rules.wraps and _has_reached_the_command(state, below):
        return state, ()
    to_group = _is_for_groups(state, stop.signum, now)
    wanted: Literal["alone", "with its group"] = "with its group" if to_group else "alone"
    held_back = _failing_ranks(state)
    actions: list[Action] = []
    # Handlers first: a rank without one may be gone, and have failed its peers, in a moment.
    for index, rank in sorted(enumerate(state.ranks), key=lambda each: not each[1].handlers):
        child = state.children[rank.child]
        if child.signalled == wanted or index in held_back:
            continue
        needs_it = rank.alive and child.signalled == "no"
        needs_it &= stop.signum not in state.passed and not _has_had(rank, stop.signum, stop.at)
        if needs_it:
            signum = stops.signal_for(state, rank)
            rank = _expecting(rank, signum)
            actions.append(Send(index, signum, "group" if to_group else "rank", but))
        elif to_group and (rank.alive or (state.rules.wraps and stop.reason != "failure")):
            actions.append(Send(index, stop.signum, "rest of group", but))
        elif to_group:  # torchrun sends nothing here, so an upload with no handler goes on
            actions.append(Send(index, stop.signum, "handlers in group", but))
        # It will not say that it took it. But one whose channel has only just closed is exiting.
        if rank.alive and (rank.mute or not rank.ready) and stop.at > rank.muted_at + SAME_SIGNAL:
            rank = rank._replace(reached_at=rank.reached_at or state.monotonic(now))
        rank = rank._replace(signalled_at=now if rank.signalled_at is None else rank.signalled_at)
        state = state.with_rank(index, rank)
        state = state.with_child(rank.child, child._replace(signalled=wanted))
        state = _signalled_with(state, rank.child, now) if to_group else state
    if actions and to_group and stop.signum == SIGINT:
        actions.append(OfferCtrlC())
    return state, tuple(actions)


def _has_reached_the_command(state: State, below: list[RankState]) -> bool:
    """Another has signalled all its ranks. If it has had one too, a second would end its patience.

    If not, it gets ours when they have ended.
    """
    is_alive = any(command.alive for command in state.ranks)
    return is_alive and bool(below) and all(rank.signalled_at is not None for rank in below)


def _is_for_groups(state: State, signum: int, now: float) -> bool:
    """A wrapped command that has ended can pass nothing on. But its end may signal its children."""
    ends = (each.died_at for each in state.ranks if state.rules.wraps and not each.alive)
    has_ended = any(state.monotonic(now) >= at + OWN_COPY for at in ends)
    return state.rules.signals_groups or signum in state.from_terminal or has_ended


def _signalled_with(state: State, child: int, now: float) -> State:
    for number, world in state.live_worlds.items():
        for index, rank in enumerate(world.ranks):
            is_reached = rank.alive and rank.child == child and rank.in_childs_group
            if is_reached and rank.signalled_at is None:
                world = world.with_rank(index, rank._replace(signalled_at=now))
        state = state.with_world(number, world)
    return state


def _failing_ranks(state: State) -> list[int]:
    """Those whose errors began the stop. torch's launchers send nothing until one has exited."""
    assert state.stop is not None
    if state.stop.reason != "failure" or stops.is_interrupted(state):
        return []
    first = [(i, rank) for i, rank in enumerate(state.ranks) if not rank.ended_in_stop]
    if any(not rank.alive and is_blamed(state, rank) for _, rank in first):
        return []
    return [index for index, rank in first if rank.failed]
