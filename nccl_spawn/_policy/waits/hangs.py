"""Watches a job that is not stopping, for a deadlock, a stall and the hang timeout.

Once all of a node's ranks are blocked or done, it looks at them until each has given the same
answer twice. Node 0 judges those answers, and the other nodes take its word.
"""

from ..._protocol import messages as m
from ..._protocol.sightings import Sighting
from ..actions import Result, Tell
from ..state import HangWatch, RankState, State
from ..stop import stops
from . import verdicts
from .verdicts import Hang, Standing

STALL_AFTER = 120.0
_SECOND_LOOK, _LATER_LOOKS = 0.75, 2.0
_UNHEARD = m.PULSE_EVERY + 1.5  # for so long after a Pulse, operations may go on unreported


def on_message(state: State, index: int, message: object, now: float) -> State:
    rank = state.ranks[index]
    match message:
        case m.Joined():
            rank = rank._replace(has_begun=True, joined=True, left=None, moved_at=now + _UNHEARD)
            rank = rank._replace(is_aborted_by_torch=False)
        case m.Left():
            rank = rank._replace(left=message, moved_at=now)
        case m.Pulse(idle, wait_number, blocked, where, asked):
            if wait_number != rank.wait_number:
                rank = rank._replace(
                    wait_number=wait_number, seen=m.Seen(), is_steady=False, looks=0
                )
                rank = rank._replace(blocked_since=now - blocked, blocked_at=where)
                rank = rank._replace(last_wait=asked or rank.last_wait)
            if wait_number and not rank.has_begun:  # in init_process_group
                rank = rank._replace(has_begun=True, began_at=now - blocked)
            rank = rank._replace(moved_at=now + _UNHEARD if idle is None else now - idle)
        case m.Debugging(False):
            return state._replace(watch=state.watch._replace(resumed_at=now))
        case m.Seen(sighting, wait_number):
            is_steady = (
                sighting is not None and wait_number == rank.wait_number and message == rank.seen
            )
            rank = rank._replace(seen=message, is_steady=is_steady, owes_look=False, looked_at=now)
        case _:
            return state
    return state.with_rank(index, rank)


def is_gone(rank: RankState) -> bool:
    return not rank.alive or rank.final


def parting(rank: RankState) -> Sighting | None:
    """What a rank had done when it ended its groups, if that is known."""
    if rank.left:
        return rank.left.sighting._replace(operations=(), behind=(), history={})
    return Sighting() if rank.ready and not rank.joined else None


def is_watching(state: State) -> bool:
    is_placed = state.phase in ("running", "sweeping", "concluding")
    return is_placed and not state.is_bound_to_end and not state.launching


def has_pulses(state: State) -> bool:
    """In any stop the ranks report Progress instead, and a deadlock is ended and not told."""
    return is_watching(state) and not state.stop


def _is_still(state: State) -> bool:
    ranks = state.ranks
    is_still = all(is_gone(rank) or (rank.wait_number and rank.answers) for rank in ranks)
    return is_still and has_pulses(state) and state.failed_at is None


def _next_look(rank: RankState) -> float | None:
    if is_gone(rank) or rank.is_steady or rank.owes_look:
        return None
    return rank.looked_at + (0, _SECOND_LOOK, _LATER_LOOKS)[min(rank.looks, 2)]


def look(state: State, now: float) -> Result:
    due = [at is not None and now >= at for at in map(_next_look, state.ranks)]
    if not _is_still(state) or not any(due):
        return state, ()
    pairs = zip(state.ranks, due, strict=True)
    ranks = (r._replace(owes_look=True, looks=r.looks + 1) if asked else r for r, asked in pairs)
    questions = (Tell(index, m.Look()) for index, asked in enumerate(due) if asked)
    return state._replace(ranks=tuple(ranks)), tuple(questions)


def judge(state: State, now: float) -> Result:
    if not has_pulses(state):
        return state, ()
    watch, own = state.watch, _own_standings(state, now)
    if [each[:2] for each in own] != [each[:2] for each in watch.own]:
        watch = watch._replace(own=own, own_at=now)
    if state.node != 0:
        verdict = state.others[0].deadlock if watch.own else None
        return state._replace(watch=watch._replace(deadlock=verdict)), ()
    others = {node: view.standings for node, view in state.others.items()}
    if (watch.own, others) != watch.judged:
        watch = _judged(watch, others, now)
    return state._replace(watch=watch), ()


def _own_standings(state: State, now: float) -> tuple[Standing, ...]:
    if not _is_still(state) or not all(is_gone(rank) or rank.is_steady for rank in state.ranks):
        return ()
    return tuple(
        Standing(state.number(index), m.Seen(parting(rank)), gone=True)
        if is_gone(rank)
        else Standing(state.number(index), rank.seen, now - rank.blocked_since)
        for index, rank in enumerate(state.ranks)
    )


def _judged(watch: HangWatch, others: dict[int, tuple[Standing, ...]], now: float) -> HangWatch:
    before = watch.judged[1] if watch.judged else {}
    heard = {n: watch.heard_at[n] if before.get(n) == each else now for n, each in others.items()}
    watch = watch._replace(judged=(watch.own, others), heard_at=heard, deadlock=None)
    if not watch.own or not all(others.values()):
        return watch
    parts = [(watch.own, watch.own_at), *((each, heard[node]) for node, each in others.items())]
    standings = [s._replace(seconds=s.seconds + now - at) for part, at in parts for s in part]
    return watch._replace(deadlock=verdicts.deadlock(sorted(standings, key=lambda s: s.rank)))


def untold_deadlock(state: State) -> Hang | None:
    found = state.watch.deadlock if has_pulses(state) else None
    return found if found and (found.wait_numbers, found.gone) != state.watch.told else None


def _idle_from(state: State) -> float | None:
    """When this node's ranks will have been idle for the hang timeout."""
    limit = state.rules.settings.hang_timeout
    moves = [max(rank.moved_at, rank.began_at) for rank in state.ranks if rank.has_begun]
    if any(rank.alive and rank.debugging for rank in state.ranks):
        return float("inf") if limit else None
    return max(*moves, state.watch.resumed_at) + limit if limit and moves else None


def is_idle(state: State, now: float) -> bool:
    return now >= (_idle_from(state) or 0)


def is_past_hang_timeout(state: State, now: float) -> bool:
    if not is_watching(state) or _idle_from(state) is None or not is_idle(state, now):
        return False
    nodes = stops.awaited_nodes(state)
    is_closing = state.closing and all(state.others[node].closing for node in nodes)
    return not is_closing and all(state.others[node].idle for node in nodes)


def _stalls_at(state: State) -> dict[int, float]:
    if not has_pulses(state) or state.watch.deadlock:
        return {}
    return {
        index: rank.blocked_since + STALL_AFTER
        for index, rank in enumerate(state.ranks)
        if rank.wait_number not in (0, rank.stalled_wait) and not is_gone(rank)
        if rank.blocked_at not in state.watch.stalls
    }


def take_stalls(state: State, now: float) -> tuple[State, bool]:
    """Whether a wait has just become a stall. Each is asked about only once."""
    due = [index for index, at in _stalls_at(state).items() if now >= at]
    for index in due:
        rank = state.ranks[index]
        state = state.with_rank(index, rank._replace(stalled_wait=rank.wait_number))
    return state, bool(due)


def next_deadline(state: State, now: float) -> float | None:
    if not is_watching(state):
        return None
    looks = map(_next_look, state.ranks) if _is_still(state) else ()
    idle = _idle_from(state)
    times = [*looks, *_stalls_at(state).values(), idle if idle and idle > now else None]
    return min((at for at in times if at is not None), default=None)
