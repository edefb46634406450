"""What is concluded about a hang, as data."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from ..._protocol.messages import Seen
from ..._protocol.sightings import Handled, Operation, Sighting
from . import out_of_step, proof, replay
from .out_of_step import OutOfStep


class Standing(NamedTuple):
    """Where one rank stands."""

    rank: int
    seen: Seen
    seconds: float = 0.0  # for which its main thread has been blocked
    gone: bool = False  # it has finished, and will never make another operation


class Wait(NamedTuple):
    """Ranks that are held up alike."""

    ranks: tuple[int, ...]
    operation: Operation
    awaited: tuple[int, ...]
    differs: bool
    where: str  # of their main threads
    seconds: float
    blocked: bool  # else it is only queued on the GPU
    is_guess: bool = False  # in a stall: the awaited are merely those that are not there too


class Hang(NamedTuple):
    waits: tuple[Wait, ...] = ()
    is_deadlock: bool = False
    gone: tuple[int, ...] = ()  # the awaited ranks that have finished
    handling: tuple[tuple[int, Handled], ...] = ()  # by rank
    wait_numbers: tuple[int, ...] = ()  # tell a deadlock from the next one at the same place
    out_of_step: OutOfStep | None = None

    @property
    def culprit(self) -> int | None:
        """The rank to look at first, if one stands out."""
        waiting = {rank for wait in self.waits for rank in wait.ranks}
        awaited = (rank for wait in self.waits for rank in wait.awaited if rank not in waiting)
        return next(iter((*(rank for rank, _ in self.handling), *self.gone)), next(awaited, None))


def describe(standings: list[Standing], suspects: tuple[int, ...] = ()) -> Hang:
    """`standings` has every rank of the job. `suspects` are those that have not answered."""
    by_rank = {each.rank: each for each in standings}
    sightings = {rank: each.seen.sighting for rank, each in by_rank.items()}
    held = replay.holds(sightings, suspects)
    held = {rank: hold for rank, hold in held.items() if not by_rank[rank].gone}
    waits = _gather(held, by_rank)
    awaited = replay.awaited_by(held.values())
    handled = ((rank, by_rank[rank].seen.handled) for rank in sorted(held))
    return Hang(
        waits,
        gone=tuple(sorted(rank for rank in awaited if by_rank[rank].gone)),
        handling=tuple((rank, each) for rank, each in handled if each),
        out_of_step=out_of_step.find(sightings, [wait.operation.group for wait in waits]),
    )


def deadlock(standings: list[Standing]) -> Hang | None:
    """Each rank is gone, or at rest in a wait. It is a deadlock if none of those waits can end."""
    live = [each for each in standings if not each.gone]
    sightings = {each.rank: each.seen.sighting for each in standings}
    still = {each.rank for each in live if each.seen.sighting and each.seen.sighting.blocked}
    frozen = proof.prove(sightings, {each.rank for each in standings if each.gone}, still).frozen
    if not live or len(frozen) < len(live):
        return None
    hang, likely = describe(standings), list(map(unbuffered, standings))
    if likely != standings and _lines(describe(likely)) != _lines(hang):
        return None  # it is one, but we could name the wrong operation
    wait_numbers = tuple(each.seen.wait_number for each in live)
    return hang._replace(is_deadlock=True, wait_numbers=wait_numbers)


def unbuffered(standing: Standing) -> Standing:
    """A proof must allow that NCCL has buffered a send. In a blocked rank it likely has not."""
    if not ((sighting := standing.seen.sighting) and sighting.blocked):
        return standing
    if all(each.needs != "nobody" for each in sighting.operations):
        return standing
    sends = (op._replace(needs="peer") if op.is_message else op for op in sighting.operations)
    sighting = sighting._replace(operations=tuple(sends))
    return standing._replace(seen=standing.seen._replace(sighting=sighting))


def _lines(hang: Hang) -> set[object]:
    return {(wait.ranks, wait.operation[:3]) for wait in hang.waits}


def _gather(held: Mapping[int, replay.Hold], standings: Mapping[int, Standing]) -> tuple[Wait, ...]:
    alike = defaultdict(list)
    for rank, hold in sorted(held.items()):
        sighting = standings[rank].seen.sighting or Sighting()
        alike[hold.operation, id(hold.awaited), sighting.where, sighting.blocked].append(rank)
    waits = []
    for (_, _, where, blocked), ranks in alike.items():
        seconds = min(standings[rank].seconds for rank in ranks)
        waits.append(Wait(tuple(ranks), *held[ranks[0]][:3], where, seconds, blocked))
    return tuple(waits)
