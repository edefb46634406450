"""Takes a picture of the ranks' stacks, and then does what it held up: a timeout's stop, or a kill.

One is taken at a time, and whatever asks meanwhile shares it. So nothing waits longer than 0.4 s,
however often a user asks.
"""

from .._protocol.messages import Inspect, Stack
from . import stops
from .actions import Action, Dump, Kill, ReadDump, Result, Show, Tell
from .outcome import Cause
from .state import Inspection, Occasion, State

ANSWER_WAIT = 0.25
DUMP_WAIT = 0.1


def take(state: State, occasion: Occasion, now: float) -> Result:
    if running := state.inspection:
        shared = running._replace(occasions=running.occasions | {occasion})
        return state._replace(inspection=shared), ()
    # One that still owes an answer is not asked again: the questions would fill its channel.
    asked = {index for index in _answering(state) if not state.ranks[index].asked}
    ranks = (r._replace(asked=True) if i in asked else r for i, r in enumerate(state.ranks))
    state = state._replace(
        ranks=tuple(ranks), inspection=Inspection(frozenset([occasion]), now, {})
    )
    return state, tuple(Tell(index, Inspect()) for index in sorted(asked))


def add(state: State, index: int, stack: Stack) -> State:
    if running := state.inspection:
        return state._replace(inspection=running._replace(stacks={**running.stacks, index: stack}))
    return state


def advance(state: State, now: float) -> Result:
    questions: tuple[Action, ...] = ()
    if any(rank.overdue and rank.alive and rank.killed_at is None for rank in state.ranks):
        state, questions = take(state, "kill", now)
    elif not state.stop and stops.is_past_timeout(state, now) and stops.is_working(state):
        state, questions = take(state, "timeout", now)
    state, actions = _advance(state, now)
    return state, (*questions, *actions)


def _answering(state: State) -> list[int]:
    return [i for i, rank in enumerate(state.ranks) if rank.answers]


def _advance(state: State, now: float) -> Result:
    running = state.inspection
    if running is None:
        return state, ()
    silent = [index for index in _answering(state) if index not in running.stacks]
    if not silent or running.stage == "reading":
        return _show(state._replace(inspection=None), running, now)
    if running.stage == "asking" and now >= running.began + ANSWER_WAIT:
        # faulthandler needs no GIL. It is the second choice, as it can crash a busy thread.
        running = running._replace(stage="dumping", silent=frozenset(silent), began=now)
        return state._replace(inspection=running), tuple(map(Dump, silent))
    if running.stage == "dumping" and now >= running.began + DUMP_WAIT:
        running = running._replace(stage="reading")
        return state._replace(inspection=running), tuple(map(ReadDump, silent))
    return state, ()


def _show(state: State, taken: Inspection, now: float) -> Result:
    live = {index: rank for index, rank in enumerate(state.ranks) if rank.alive}
    doomed = [index for index, rank in live.items() if rank.overdue and rank.killed_at is None]
    timed_out = "timeout" in taken.occasions and not state.stop and stops.is_working(state)
    occasion: Occasion = "kill" if doomed else "timeout" if timed_out else "asked"
    if occasion == "asked" and "asked" not in taken.occasions:  # its reason has gone meanwhile
        return state, ()
    stacks = {state.number(index): taken.stacks.get(index) for index in live}
    actions: list[Action] = []
    if stacks:
        actions.append(Show(occasion, stacks, frozenset(map(state.number, taken.silent))))
    if occasion != "asked":  # a job that goes on will end somewhere else
        ranks = list(state.ranks)
        for index, rank in live.items():
            stack = taken.stacks.get(index)
            ranks[index] = rank._replace(last_seen=stack.frames if stack else ())
        for index in doomed:
            ranks[index] = ranks[index]._replace(killed_at=now)
        state = state._replace(ranks=tuple(ranks))
    actions += map(Kill, doomed)
    if timed_out:
        state, begun = stops.begin_for(state, Cause("timeout"), now)
        actions += begun
    return state, tuple(actions)
