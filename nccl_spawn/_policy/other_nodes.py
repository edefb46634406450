"""Makes one job of several nodes: one stop, one last step, one verdict."""

from collections import Counter
from signal import SIGTERM

from .actions import CountSteps, Result, SetLastStep, Share
from .events import NodeLost, NodeSaid, NodeWaits
from .outcome import Cause, Outcome
from .state import NodeView, State
from .stop import peers, stops
from .waits import early_leavers, hangs, latecomers, standstill
from .worlds import outliving

ANY = 2**31  # as the number of a round or a picture: the node is ready for every one


def on_event(state: State, event: NodeSaid | NodeLost | NodeWaits, now: float) -> Result:
    if state.phase in ("preparing", "over"):  # it is about an attempt that has ended
        return state, ()
    match event:
        case NodeSaid(node, view):
            state = state._replace(others={**state.others, node: view})
            if view.stop and view.stops_ended >= state.stops_ended:
                return stops.begin(state, "remote", view.stop, now)
        case NodeLost(node, at, how):
            cause = Cause("lost", at, text=f"node {node} {how}")
            state = state._replace(lost={node: cause, **state.lost})
            if losses(state):
                return stops.begin(state, "lost", SIGTERM, now)
        case NodeWaits() if _is_worth_resizing(state):
            cause = Cause("resize", text="starting again to admit a new node")
            return stops.begin_for(state, cause, now)
    return state, ()


def _is_worth_resizing(state: State) -> bool:
    """Not once the work is done, which would then be done twice, nor when the attempt is ending."""
    unfinished = state.launching or any(rank.alive and not rank.ended for rank in state.ranks)
    return unfinished and not state.stop and state.failed_at is None


def losses(state: State) -> tuple[Cause, ...]:
    """A node that has said how it ended is free to go, unless we need it to hear of the rest."""
    if all(view.end for view in state.others.values()):
        return ()
    lost = sorted(state.lost.items())
    return tuple(cause for node, cause in lost if node == 0 or not state.others[node].end)


def is_spoken_for(state: State) -> bool:
    """Whether an earlier node tells what concerns the whole job, in the same log."""
    if state.speaker is None or losses(state) or state.impatient:
        return False
    speaker = state.others.get(state.speaker)
    return speaker is not None and speaker.pictured != ANY  # else it lacks this world


def are_closing(state: State) -> bool:
    return all(state.others[node].closing for node in stops.awaited_nodes(state))


def agree_on_last_step(state: State, now: float) -> Result:
    """should_stop() turns true at the first call that no rank of any node has made yet."""
    if state.last_step is not None or not (state.stop or state.phase == "sweeping"):
        return state, ()
    if outliving.may_end(state):
        return state, ()
    if state.steps is None and state.ranks and not state.swept:
        return state, (CountSteps(),)
    if not state.stop or any(state.others[n].steps is None for n in stops.awaited_nodes(state)):
        return state, ()
    last = 1 + max([state.steps or 0, *(view.steps or 0 for view in state.others.values())])
    return state._replace(last_step=last), (SetLastStep(last),)


def share(state: State, now: float) -> Result:
    if not state.others:
        return state, ()
    closing = state.closing
    view = NodeView(
        stop=state.stop.signum if state.stop else None if state.failed_at is None else SIGTERM,
        closing=closing,
        peers=peers.own(state, now) if state.stop or closing else (),
        steps=state.steps,
        end=_own_outcome(state),
        round=state.round.number,
        why=state.round.why,
        marked=_marked(state),
        standings=() if state.stop or state.node == 0 else state.watch.own,
        deadlock=state.watch.deadlock if state.node == 0 and not state.stop else None,
        loads=() if state.stop or state.node == 0 else state.pacing.own,
        stragglers=state.stragglers if state.node == 0 else (),
        idle=bool(state.rules.settings.hang_timeout) and hangs.is_idle(state, now),
        still=standstill.is_still(state),
        has_begun=any(rank.has_begun for rank in state.ranks),
        has_timed_out=not state.stop and stops.is_past_timeout(state, now),
        is_for_a_failure=state.has_failed_first,
        has_gone_on=outliving.has_gone_on(state, now),
        stops_ended=state.stops_ended,
        wanted=state.picture.wanted,
        gentle=state.picture.gentle,
        pictured=state.picture.served,
        views=state.picture.views,
        worlds={each.generation: each.shared for each in state.worlds.values() if not each.key},
    )
    return (state, ()) if view == state.shared else (state._replace(shared=view), (Share(view),))


def _marked(state: State) -> int:
    """A node whose ranks are gone is ready for any round, and may be too busy to say so then."""
    if state.phase in ("sweeping", "concluding"):
        return ANY
    return state.round.number - (state.round.stage == "marking")


def _own_outcome(state: State) -> Outcome | None:
    if state.swept is None:
        return None
    causes = (*state.causes, *state.swept.causes)
    return state.swept._replace(causes=tuple(c._replace(at=c.at + state.epoch) for c in causes))


def _of_all(causes: tuple[Cause, ...], nodes: int) -> tuple[Cause, ...]:
    """A signal that every node has had, as a scheduler's, was for no node or rank of its own."""
    counts = Counter(each.signum for each in causes if each.kind == "signal" and nodes > 1)
    return tuple(c._replace(text="", rank=None) if counts[c.signum] == nodes else c for c in causes)


def whole_outcome(state: State) -> Outcome:
    """Ours with the other nodes', so that every node comes to the same verdict."""
    own = _own_outcome(state)
    assert own is not None
    ends = {node: view.end for node, view in sorted(state.others.items()) if view.end}
    causes = [
        cause._replace(text=f"{cause.text} on node {node}")
        for node, end in ends.items()
        for cause in end.causes
    ]
    ranks = [rank for end in (own, *ends.values()) for rank in end.ranks]
    whole = own._replace(
        causes=_of_all((*own.causes, *causes, *losses(state)), 1 + len(state.others)),
        ranks=tuple(sorted(ranks, key=lambda rank: rank.rank)),
        wrappers=tuple(each for end in (own, *ends.values()) for each in end.wrappers),
        stragglers=state.stragglers,
        nodes_with_survivors=tuple(node for node, end in ends.items() if end.survivors),
    )
    return latecomers.explain(early_leavers.explain(whole))
