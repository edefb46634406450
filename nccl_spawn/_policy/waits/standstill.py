"""Watches for a job in which no operation begins or ends, and no process works.

That proves nothing, so it leads to words alone.

Spinning in a wait for the GPU is no work, nor is a loop that only polls.
"""

from ..._protocol.paces import Pace
from ..actions import Measure, Result
from ..events import Measured
from ..state import State, Stillness, Use
from ..stop import stops
from . import hangs

AFTER = 9.0  # and the picture takes one more
BUSY = 0.05  # of a core. A rank that only waits in Gloo takes about a fifth of that
_BYTES = 50_000  # a second, read or written
_EVERY_AT_WORK = 3.2
_EVERY = 2.0
_SCAN_EVERY = 30.0  # once it is a standstill. Listing the job's processes takes milliseconds


def _is_watching(state: State) -> bool:
    """With several nodes, one that has yet to make a group may be what the others wait for."""
    has_begun = state.others or any(rank.has_begun for rank in state.ranks)
    is_running = hangs.is_watching(state) and state.phase == "running" and not state.closing
    return bool(has_begun) and is_running and not state.watch.deadlock


def next_look(state: State) -> float | None:
    still = state.stillness
    pause = _EVERY_AT_WORK if still.since is None else _EVERY
    return still.looked_at + pause if _is_watching(state) else None


def look(state: State, now: float) -> Result:
    still, due = state.stillness, next_look(state)
    if due is None or now < due:
        return state, ()
    is_new = still.since is not None and not still.pictures
    is_scan = is_new or (still.since is not None and now >= still.scanned_at + _SCAN_EVERY)
    pids = (*(rank.pid for rank in state.ranks if rank.alive), *still.working)
    still = still._replace(looked_at=now, scanned_at=now if is_scan else still.scanned_at)
    return state._replace(stillness=still), (Measure(tuple(dict.fromkeys(pids)), is_scan),)


def on_measured(state: State, measured: Measured, now: float) -> State:
    still, paces = state.stillness, measured.paces
    resting = {rank.pid for i, rank in enumerate(state.ranks) if paces.get(i, Pace()).rests}
    working = [
        pid
        for pid, use in measured.uses.items()
        if _has_worked(*still.uses.get(pid, (now, use)), now, use, pid in resting)
    ]
    uses = {pid: (now, use) for pid, use in measured.uses.items()}
    movers = state.ranks if state.stop else paces.values()  # in a stop no rank leaves its pace
    moved_at = max((each.moved_at for each in movers), default=0.0)
    is_debugged = any(rank.alive and rank.debugging for rank in state.ranks)
    if working or moved_at != still.moved_at or is_debugged or not still.uses:
        still = still._replace(since=None, pictures=0, working=tuple(working[:1]), uses=uses)
    else:
        since = still.measured_at if still.since is None else still.since
        still = still._replace(
            since=since, uses=uses if measured.is_scan else {**still.uses, **uses}
        )
    return state._replace(stillness=still._replace(measured_at=now, moved_at=moved_at))


def _has_worked(then: float, before: Use, now: float, use: Use, is_resting: bool) -> bool:
    """On a full machine, one that has run at both looks may have had next to no time."""
    computes = use.seconds - before.seconds > BUSY * (now - then)
    computes |= before.doing == use.doing == "runs"
    moves_data = use.bytes - before.bytes > _BYTES * (now - then)
    return (computes and not is_resting) or moves_data or use.doing == "waits for the disk"


def _lasted(still: Stillness) -> float:
    return 0.0 if still.since is None else still.measured_at - still.since


def is_still(state: State) -> bool:
    """This node's part of the job."""
    is_done = state.phase in ("sweeping", "concluding") or (bool(state.ranks) and state.closing)
    return is_done or (_is_watching(state) and _lasted(state.stillness) >= AFTER)


def holds(state: State) -> bool:
    # Below --wrap, a group's other ranks may be working on a node that we know nothing of.
    is_known = len(state.ranks) >= state.size or state.others or not _has_a_group(state)
    has_begun = any(each.has_begun for each in state.ranks) or any(
        view.has_begun for view in state.others.values()
    )
    is_ours = has_begun and hangs.is_watching(state) and not state.watch.deadlock
    others = (state.others[node].still for node in stops.awaited_nodes(state))
    is_open = _is_watching(state) or not _are_others_closing(state)
    return bool(is_known) and is_ours and is_open and is_still(state) and all(others)


def _are_others_closing(state: State) -> bool:
    return all(state.others[node].closing for node in stops.awaited_nodes(state))


def _has_a_group(state: State) -> bool:
    return any(rank.joined for rank in state.ranks)


def take_if_due(state: State) -> tuple[State, bool]:
    """A rank may go on to another wait with no work, so it is pictured again, ever less often."""
    still = state.stillness
    is_due = not still.pictures or _lasted(still) >= AFTER * (2 ** (still.pictures + 1) - 1)
    if not is_due or not holds(state):
        return state, False
    return state._replace(stillness=still._replace(pictures=still.pictures + 1)), True
