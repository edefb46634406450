"""Words for who waits for whom."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence

from .._policy.outcome import Straggler
from .._policy.state import RankView
from .._policy.waits.verdicts import Hang, Wait
from .._protocol import frames
from .._protocol.sightings import BARRIER, RECV, UNKNOWN_SIZE, Handled, Operation
from . import wording

_WAITS_SHOWN = 8
_PLACES_SHOWN = 3
_ACTIVITIES = {"busy": "using the CPU", "idle": "not using the CPU", "stopped": "paused"}


def summary(hang: Hang) -> str:
    """The heart of it, in one line."""
    if hang.handling:
        rank, handled = hang.handling[0]
        return f"rank {rank} is stuck while it handles {wording.printable(handled.summary, 100)}"
    if hang.gone:
        wait = next(wait for wait in hang.waits if not set(hang.gone).isdisjoint(wait.awaited))
        verb = _verb(wait.ranks, *(("waits", "wait") if hang.is_deadlock else ("was", "were")))
        left = f"{wording.ranks(hang.gone)} left early"
        return f"{left}, while {wording.ranks(wait.ranks)} {verb} {_in(wait)}"
    if differing := [wait for wait in hang.waits if wait.differs][:_PLACES_SHOWN]:
        if len(differing) == 1:  # the other side is native code, which has queued more since
            sides = (wait for wait in hang.waits if wait.ranks[0] in differing[0].awaited)
            differing += list(sides)[:1]
        is_sized = len({wait.operation.name for wait in differing}) == 1
        first, *others = ((wait.ranks, _in(wait, is_sized)) for wait in differing)
        parts = (f"{wording.ranks(ranks)} {text}" for ranks, text in others)
        return ", ".join([f"{_they_are(first[0])} {first[1]}", *parts])
    if hang.waits and hang.culprit is not None and not hang.is_deadlock:
        return f"{_they_are(hang.waits[0].ranks)} {_in(hang.waits[0])}, for rank {hang.culprit}"
    if hang.waits:
        return f"{wording.ranks(r for wait in hang.waits for r in wait.ranks)} wait for each other"
    return "no operation has begun or ended, although no rank waits for another"


def waits_in_full(hang: Hang) -> list[str]:
    return _listed(hang, _in_full)


def findings(hang: Hang, views: Sequence[RankView]) -> list[str]:
    by_rank = {each.standing.rank: each for each in views}
    return _listed(hang, _in_full if hang.is_deadlock else lambda wait: _finding(wait, by_rank))


def _listed(hang: Hang, describe: Callable[[Wait], str]) -> list[str]:
    shown = sorted(hang.waits, key=lambda wait: not wait.differs)[:_WAITS_SHOWN]
    more = sum(len(wait.ranks) for wait in hang.waits) - sum(len(wait.ranks) for wait in shown)
    return [*dict.fromkeys(map(describe, shown)), *[f"and {more} more ranks wait"] * bool(more)]


def stall(wait: Wait, views: Sequence[RankView]) -> str:
    by_rank = {each.standing.rank: each for each in views}
    places = _places(wait.awaited, by_rank)
    awaited = "; ".join(f"{wording.ranks(ranks)}, which {text}" for ranks, text in places)
    who = f"{wording.ranks(wait.ranks)} {_verb(wait.ranks, 'has', 'have')}"
    whom = f"{', perhaps' * wait.is_guess} for {awaited}" if awaited else ", with no rank missing"
    return f"{who} waited {wait.seconds:.0f} s {_in(wait)}{whom}"


def straggler(slow: Straggler, with_host: bool) -> str:
    who = f"rank {slow.rank}" + f" on {slow.host}" * with_host
    place = f", which spends it at {slow.where}" * bool(slow.where)
    place += ", waiting for its data loader's workers" if slow.awaits_loader else ""
    return wording.printable(f"the other ranks wait {slow.share:.0%} of the time for {who}{place}")


def tracebacks(handling: Iterable[tuple[int, Handled]]) -> list[str]:
    alike = defaultdict(list)
    for rank, handled in handling:
        alike[handled.traceback].append(rank)
    return [
        f"{wording.ranks(ranks)} got stuck while handling this error:\n"
        + wording.clipped(text).rstrip("\n")
        for text, ranks in list(alike.items())[:_PLACES_SHOWN]
    ]


def _verb(ranks: Sequence[int], one: str, several: str) -> str:
    return one if len(ranks) == 1 else several


def _they_are(ranks: Sequence[int]) -> str:
    return f"{wording.ranks(ranks)} {_verb(ranks, 'is', 'are')}"


def _in(wait: Wait, in_detail: bool = False) -> str:
    each = wait.operation
    details = f" ({', '.join(_arguments(each))})" if in_detail and _arguments(each) else ""
    place = wording.printable(each.where or wait.where)
    return f"in {_name(each)}{details}" + f" at {place}" * bool(place)


def _name(each: Operation) -> str:
    if not each.is_message:
        return wording.printable(each.role) or each.name or "a collective of torch's own"
    peer = "any rank" if each.peer is None else f"rank {each.peer}"
    tag = f" with tag {each.tag}" * bool(each.tag)
    return f"{each.name} {'from' if each.name == RECV else 'to'} {peer}{tag}"


def _arguments(each: Operation) -> list[str]:
    known = {
        f"{each.size:,} bytes": each.size != UNKNOWN_SIZE and each.name != BARRIER,
        f"root {each.peer}": each.peer is not None and not each.is_message,
    }
    return [text for text, is_known in known.items() if is_known]


def _in_full(wait: Wait) -> str:
    each = wait.operation
    kind = "message" if each.is_message else "collective"
    group = wording.group(each.group)
    facts = [f"{kind} {each.number} of {group}", *_arguments(each)] * bool(each.group.backend)
    if each.where and each.where != wait.where:
        facts.append(f"blocked at {wording.printable(wait.where)}")
    who = f"{wording.ranks(wait.ranks)} {_verb(wait.ranks, 'has', 'have')}"
    awaited = f" for {wording.ranks(wait.awaited)}" if wait.awaited else ""
    details = f" ({', '.join(facts)})" if facts else ""
    return f"{who} waited {wait.seconds:.0f} s{awaited} {_in(wait)}{details}"


def _finding(wait: Wait, views: dict[int, RankView]) -> str:
    each, who = wait.operation, wording.ranks(wait.ranks)
    if each.group.backend == "nccl":  # the call has returned, and the wait comes later
        verb = _verb(wait.ranks, "has queued", "have queued")
    else:
        verb = _verb(wait.ranks, "waits in", "wait in")
    what = _name(each)
    if each.group.backend and not each.is_message:
        what += f", collective {each.number}"
    is_named = each.group.name != "0" and each.group.backend
    group = f" of group {wording.printable(each.group.name)}" if is_named else ""
    places = _places(wait.awaited, views)
    absent = (f"{wording.ranks(r)} {_fault(wait, r, views)}{text}" for r, text in places)
    place = f" at {wording.printable(each.where)}" * bool(each.where)
    return f"{who} {verb} {what}{group}{place}; {'; '.join(absent)}"


def _fault(wait: Wait, ranks: list[int], views: dict[int, RankView]) -> str:
    """Of one that does not answer we cannot tell how far it is."""
    if silent := [views[rank] for rank in ranks if rank in views and views[rank].silent]:
        is_said = silent[0].activity and not silent[0].stack
        return "" if is_said else _verb(ranks, "does not answer and ", "do not answer and ")
    if wait.differs:
        return "entered it differently and "
    if wait.operation.is_message:
        deed = "sent" if wait.operation.name == RECV else "asked for"
        return f"{_verb(ranks, 'has', 'have')} not {deed} it and "
    return "never entered it and "


def _places(ranks: Iterable[int], views: dict[int, RankView]) -> list[tuple[list[int], str]]:
    alike = defaultdict(list)
    for rank in ranks:
        alike[_whereabouts(views.get(rank))].append(rank)
    kinds = list(alike.items())
    if rest := [rank for _, ranks in kinds[_PLACES_SHOWN:] for rank in ranks]:
        kinds[_PLACES_SHOWN:] = [("elsewhere", rest)]
    return [(ranks, f"{_verb(ranks, 'is', 'are')} {text}") for text, ranks in kinds]


def _whereabouts(view: RankView | None) -> str:
    if view is None or view.standing.gone:
        return "gone"
    place = view.stack and frames.where(view.stack.frames)
    text = f"at {wording.printable(place)}" if place else "outside the script"
    if view.silent and not view.stack:
        held = "" if view.activity == "stopped" else ", likely with the GIL held"
        text = f"not answering{held} (kill -URG shows where)" if view.activity else "out of sight"
    return f"{text} and {_ACTIVITIES[view.activity]}" if view.activity else text
