"""What a signal means, and which rank gets it when."""

from signal import SIGINT, SIGKILL, SIGTERM

from .._system.signals import PASSED, SHOW, STOPS
from . import pictures, stops
from .actions import Kill, KillTheRest, Result, Send
from .events import PictureAsked, Signalled, StopAsked
from .outcome import Cause
from .state import State

SAME_SIGNAL = 0.5  # repeats within this count as one
OWN_COPY = 0.1  # how long a scheduler that signals every pid gets to reach a rank before we do


def is_stop(state: State, signum: int) -> bool:
    """Whether this signal, sent to the launcher now, stops the job."""
    if signum == SIGINT and _at_debugger(state):
        return False
    return signum in STOPS or signum in state.rules.extra_stops


def _at_debugger(state: State) -> list[int]:
    """The ranks whose debugger has the next Ctrl-C."""
    ranks = () if state.stop else state.ranks
    return [index for index, rank in enumerate(ranks) if rank.alive and rank.debugging]


def _on_signal(state: State, signum: int, source: str, now: float) -> Result:
    if signum == SHOW:
        return pictures.take(state, "asked", now)
    if signum in PASSED and not is_stop(state, signum):
        passing = (*state.passing, (signum, now)) if state.phase == "running" else ()
        return state._replace(passing=passing), ()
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
    return stops.begin_for(state, Cause("signal", signum=signum), now)


def on_request(state: State, asked: Signalled | StopAsked | PictureAsked, now: float) -> Result:
    if isinstance(asked, Signalled):
        return _on_signal(state, asked.signum, asked.source, now)
    if isinstance(asked, PictureAsked):
        return pictures.take(state, asked.occasion, now)
    signum = SIGKILL if asked.at_once else SIGTERM
    state, begun = stops.begin_for(
        state, Cause("signal", signum=signum, text=", from nccl-jobs"), now
    )
    if asked.at_once and state.stop:  # the other nodes learn of it by the stop's signal
        state = state._replace(stop=state.stop._replace(signum=SIGKILL))
    return state, begun


def kill_if_asked(state: State, now: float) -> Result:
    """No signal and no picture comes first: a save that began meanwhile would only be cut."""
    signums = (state.stop and state.stop.signum, *(view.stop for view in state.others.values()))
    if SIGKILL not in signums or state.phase != "running":
        return state, ()
    doomed = [i for i, rank in enumerate(state.ranks) if rank.alive and rank.killed_at is None]
    for index in doomed:
        state = state.with_rank(index, state.ranks[index]._replace(killed_at=now, signalled=True))
    return state, (*map(Kill, doomed), *[KillTheRest()] * bool(doomed or state.heirs))


def pass_signals(state: State, now: float) -> Result:
    due = [each for each in state.passing if now >= each[1] + OWN_COPY]
    if state.launching or not (due or state.stop):
        return state, ()
    ranks, actions = [], []
    for index, rank in enumerate(state.ranks):
        wanted = list(due)
        stop = None if rank.signalled else state.stop
        # Our own handler acts only once, so only the user's needs sparing a second copy.
        if stop and (stop.signum not in rank.handlers or now >= stop.at + OWN_COPY):
            rank = rank._replace(signalled=True)
            wanted += [] if rank.failed else [(stop.signum, stop.at)]
            if rank.alive and (rank.mute or not rank.ready):  # it will not say that it took it
                rank = rank._replace(reached_at=rank.reached_at or state.monotonic(now))
        for signum, at in wanted if rank.alive and not rank.final else ():
            if not any(each == signum and when >= at - SAME_SIGNAL for each, when in rank.heard):
                rank = rank._replace(expected=(*rank.expected[-8:], signum))
                actions.append(Send(index, signum))
        ranks.append(rank)
    return state._replace(ranks=tuple(ranks), passing=state.passing[len(due) :]), tuple(actions)
