"""The end of an attempt: the wait for other nodes, and whether to start again."""

from typing import Literal

from .._system.signals import PASSED
from . import blame, other_nodes
from .actions import Finish, Result
from .events import Cleared
from .outcome import Outcome
from .state import State
from .stop import stops
from .worlds import outcomes

OTHERS_WAIT = 20.0  # on top of the grace, for another node's sweep and GPU check


def on_cleared(state: State, cleared: Cleared, now: float) -> State:
    state = state._replace(phase="concluding", swept_at=now, epoch=cleared.epoch)
    ends = blame.judge_all(state, now)
    # Freeing a GPU's memory can take a killed rank seconds. If it never dies, it is a survivor.
    ranks = (rank for each in (state, *state.worlds.values()) for rank in each.ranks)
    dying = {rank.pid for rank in ranks if rank.killed_at is not None}
    leftovers = tuple(each for each in cleared.leftovers if each.pid not in dying)
    launched = Outcome((), ends, leftovers, cleared.survivors, cleared.gpus)
    return state._replace(swept=outcomes.of_job(state, launched, now))


def finish_if_due(state: State, now: float) -> Result:
    if state.phase != "concluding" or _waits_for_others(state, now):
        return state, ()
    outcome = other_nodes.whole_outcome(state)
    again = _again(state, outcome)
    is_heard = not stops.awaited_nodes(state)  # else the nodes may differ on the cause
    finish = Finish(outcome, again, is_heard and other_nodes.is_spoken_for(state))
    if again is None:
        return state._replace(phase="over"), (finish._replace(requeues=_requeues(state, outcome)),)
    fresh = State(
        state.rules,
        state.started,
        state.frozen,
        state.restarts + (again == "restart"),
        joining_since=state.joining_since,
    )
    return fresh, (finish._replace(imports=state.imports),)


def _waits_for_others(state: State, now: float) -> bool:
    """They may need our store, and their ranks may be the cause."""
    if state.impatient or not stops.awaited_nodes(state):
        return False
    if not state.stop or not state.causes:  # their own deadlines bound it, or their silence
        return True
    since = max(state.stop.at, state.swept_at)
    return now < since + state.rules.settings.shutdown_timeout + OTHERS_WAIT


def _requeues(state: State, outcome: Outcome) -> bool:
    """Once, after a scheduler's warning and nothing else."""
    was_warned = bool(outcome.causes) and all(each.signum in PASSED for each in outcome.causes)
    ends = (each.end in ("finished", "stopped") and not each.aborted for each in outcome.ranks)
    is_clean = all(ends) and not (outcome.failures or outcome.leaks or state.is_cancelled)
    return state.rules.requeues and state.node == 0 and was_warned and is_clean


def _again(state: State, outcome: Outcome) -> Literal["restart", "resize"] | None:
    """This uses only what all nodes know alike, so that they agree."""
    kinds = {cause.kind for cause in (*outcome.causes, outcome.cause)}
    if outcome.leaks or kinds - {"failure", "hang", "lost", "resize", "command"}:
        return None
    if "lost" in kinds and not state.rules.replaces_lost_nodes:
        return None
    if outcome.cause.kind == "resize":
        return "resize"
    return "restart" if state.restarts < state.rules.max_restarts else None
