"""Words for what is likely behind a hang, beyond who waits for whom."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import pairwise

from .._policy.state import RankView
from .._policy.waits.out_of_step import OutOfStep, Side
from .._policy.waits.verdicts import Hang
from .._protocol import frames
from .._protocol.messages import Frame, Stack
from .._protocol.sightings import SEND, Entrance, Sighting
from . import stacks, wording

_SHOWN = 4


def of(views: Sequence[RankView], hang: Hang) -> list[str]:
    """The weightiest first."""
    return [*of_start(views), *_of_new_groups(views), *_by_rank(views, _of_rank), *of_history(hang)]


def _by_rank(views: Iterable[RankView], say: Callable[[RankView, Stack], str]) -> list[str]:
    alike = defaultdict(list)
    for view in views:
        if view.stack and (text := say(view, view.stack)):
            alike[text].append(view.standing.rank)
    return [f"{wording.ranks(ranks)}: {text}" for text, ranks in alike.items()][:_SHOWN]


def _sightings(views: Iterable[RankView]) -> dict[int, Sighting]:
    found = ((each.standing.rank, each.standing.seen.sighting) for each in views)
    return {rank: each for rank, each in found if each}


def of_start(views: Sequence[RankView]) -> Iterator[str]:
    there = {rank: each.entrance for rank, each in _sightings(views).items() if each.entrance}
    facts: dict[str, Callable[[Entrance], object]] = {
        "meet at different places": lambda each: each.place,
        "give different world sizes": lambda each: each.size,
    }
    for name, fact in facts.items():
        if len(alike := _grouped(there, fact)) > 1:
            parts = (f"{wording.ranks(r)}: {wording.printable(str(v))}" for v, r in alike.items())
            yield f"the ranks {name} ({'; '.join(list(parts)[:_SHOWN])})"
            return
    for seat, ranks in _grouped(there, lambda each: each.seat).items():
        if len(ranks) > 1:
            who = wording.ranks(ranks)
            yield f"{who} each call init_process_group with rank={seat}, which only one may have"
            return
    for entrance in list(there.values())[:1]:
        if entrance.size > len(views):
            seats = {each.seat for each in there.values()}
            missing = wording.ranks(set(range(min(entrance.size, 100_000))) - seats)
            yield (
                f"init_process_group waits for a world of {entrance.size}, but this job has "
                f"{len(views)}: {missing} never came to {wording.printable(entrance.place)}"
            )


def _grouped(
    there: dict[int, Entrance], fact: Callable[[Entrance], object]
) -> dict[object, list[int]]:
    alike = defaultdict(list)
    for rank, each in there.items():
        alike[fact(each)].append(rank)
    return alike


def _of_new_groups(views: Sequence[RankView]) -> Iterator[str]:
    """torch names a group by how many the rank has made before it."""
    meanings: dict[str, dict[tuple[int, ...], list[int]]] = defaultdict(lambda: defaultdict(list))
    for rank, each in _sightings(views).items():
        for name, seats in {(key.name, seats) for key, seats in each.members.items()}:
            meanings[name][seats].append(rank)
    for name, alike in meanings.items():
        if sum(map(len, alike)) > len(set().union(*alike)):  # disjoint groups may share a name
            parts = [f"{list(seats)} in {wording.ranks(r)}" for seats, r in alike.items()]
            yield (
                f"the calls of new_group differ: group {wording.printable(name, 12)} is "
                f"{', but '.join(parts[:_SHOWN])}. Every rank must make all groups, in one order"
            )
            return


def _of_rank(view: RankView, stack: Stack) -> str:
    functions = {frame.function for frame in stack.frames if frames.is_standard(frame.file)}
    if stack.lock:
        path, may_be_stale = stack.lock
        stale = "If no other process is at work under it, a killed run has left it: remove it"
        advice = stale if may_be_stale else "A live process holds it, perhaps another rank"
        return f"the lock file {wording.printable(path)} is taken. {advice}"
    if "_finalize_join" in functions:
        return "the script has ended, but nobody reads what it has put on a multiprocessing queue"
    if "_exit_function" in functions:
        return "the script has ended, but a process that it has started has not"
    for thread in sorted(stack.threads, key=lambda each: not stacks.has_script(each.frames)):
        name, place = wording.printable(thread.name, 60), frames.where(thread.frames)
        if "_shutdown" in functions and not thread.is_daemon and place:
            return f"the script has ended, but its thread {name!r}, at {place}, is no daemon"
        if thread.shares_a_group:
            is_saving = any("checkpoint/" in frame.file for frame in thread.frames)
            return (
                f"{'the thread of async_save' if is_saving else f'the thread {name!r}'} uses the "
                "main thread's group, so their operations can pair up wrongly. Give it its own"
            )
    if any(frame.function == "_finalize_join" for each in view.workers for frame in each.frames):
        return "its worker cannot end until somebody reads what that has put on a queue"
    if _has_lost_a_task(view, stack):
        return "its pool's workers have nothing to do, so one has likely died with its task"
    is_joining = "_shutdown" in functions
    is_exiting = any(frame.function == "finish_users_work" for frame in stack.frames)
    return "the script has ended, and this is an exit handler" * (is_exiting and not is_joining)


def _has_lost_a_task(view: RankView, stack: Stack) -> bool:
    def is_in_a_pool(file: str) -> bool:
        return file.endswith(("multiprocessing/pool.py", "multiprocess/pool.py"))

    def is_idle(worker: Sequence[Frame]) -> bool:
        steps = pairwise(worker)
        return any(is_in_a_pool(a.file) and b.function == "get" for a, b in steps)

    workers = [w.frames for w in view.workers if not w.command]
    is_waiting = any(is_in_a_pool(frame.file) for frame in stack.frames)
    of_pools = [each for each in workers if not each or any(is_in_a_pool(f.file) for f in each)]
    return is_waiting and bool(of_pools) and all(map(is_idle, of_pools))


def of_history(hang: Hang) -> list[str]:
    return [_out_of_step(hang.out_of_step)] if hang.out_of_step else []


def _out_of_step(found: OutOfStep) -> str:
    when = f"{'at' if found.is_first else 'at or before'} collective {found.number}"
    sides = sorted(found.sides, key=lambda side: (side.origin is None, side.ranks))
    return (
        f"the ranks likely fell out of step {when} of {wording.group(found.group)}, "
        f"where {', but '.join(map(_side, sides))}"
    )


def _side(side: Side) -> str:
    who = wording.ranks(side.ranks)
    if side.origin is None:
        return f"{who} did not"
    if side.origin.places == ("FSDP",):
        return f"{who} made FSDP's {side.origin.name}"
    return (
        f"{who} called {side.origin.name} at {wording.printable(' from '.join(side.origin.places))}"
    )


def doubts(views: Sequence[RankView]) -> str:
    """Why a standstill is not called a deadlock."""
    live = [each for each in views if not each.standing.gone]
    alike = defaultdict(list)
    for view in live:
        alike[_doubt(view, len(views))].append(view.standing.rank)
    alike.pop("", None)
    reasons = [text.replace("{}", wording.ranks(ranks), 1) for text, ranks in alike.items()]
    return "; ".join(reasons[:_SHOWN]) or "we cannot prove that none of these waits can end"


def _doubt(view: RankView, ranks: int) -> str:
    stack, sighting = view.stack, view.standing.seen.sighting
    if stack is None:
        return "we have no answer from {}"
    if not (sighting and sighting.blocked):
        call = wording.printable(stack.call)
        return f"we cannot tell what {{}} awaits in {call}" if call else "{} may yet go on"
    if stack.timeout is not None:
        return f"a timeout of {stack.timeout:g} s will end the wait of {{}}"
    if acting := next((each for each in stack.threads if each.may_act), None):
        return f"in {{}}, the thread {wording.printable(acting.name, 60)!r} may yet use a group"
    if sighting.entrance and sighting.entrance.size > ranks:
        return "a process from elsewhere may yet join {}"
    if any(each.name == SEND and each.needs == "nobody" for each in sighting.operations):
        return "NCCL may have buffered a send of {}"
    return ""
