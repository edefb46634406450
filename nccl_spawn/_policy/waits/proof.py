"""Which waits can never end. A verdict on a running job rests on this, and so does a stop.

Whatever is unknown is taken to end. The ranks' lists need not be of one moment, since the first
rank to move would have needed another to move before it. A false verdict needs a thread of native
code that later calls the script back, or ranks that cross their functional collectives on DDP's own
group while all are in GPU work of over 2 s.
"""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from ..._protocol.sightings import Sighting
from . import replay
from .replay import Hold


class Proof(NamedTuple):
    # By rank: the wait of its main thread and then of each other thread, or None if it may end.
    waits: Mapping[int, tuple[Hold | None, ...]]
    frozen: Collection[int]  # the ranks that will never make another operation unless freed

    def roots(self, first: Collection[int]) -> dict[int, list[Hold]]:
        """The waits to end now. One that is only behind these may yet be met by a freed rank.

        Of ranks that wait for each other, those in `first` are freed before the rest.
        """
        found = {r: [each for each in self._stuck(r) if each.is_final] for r in self.waits}
        ring = {rank for rank in self.frozen if not found[rank]}
        while (kept := self._within(ring)) != ring:
            ring = kept
        for rank in ring.intersection(first) or ring:
            found[rank] = self._stuck(rank)
        return {rank: holds for rank, holds in found.items() if holds}

    def _stuck(self, rank: int) -> list[Hold]:
        return [each for each in self.waits[rank] if each]

    def _within(self, ranks: set[int]) -> set[int]:
        """Those that both wait for one of these, and are awaited by one."""
        awaited = replay.awaited_by(each for rank in ranks for each in self._stuck(rank))
        return {
            rank
            for rank in ranks & awaited
            if any(not ranks.isdisjoint(each.awaited) for each in self._stuck(rank))
        }


def prove(
    sightings: Mapping[int, Sighting | None],
    gone: Collection[int],
    still: Collection[int],
    in_stop: bool = False,
) -> Proof:
    """A wait can never end if it needs a rank that is gone, or one that is frozen in turn.

    `gone` ranks are dead or have ended their groups. `still` ones do nothing until one of their
    waits ends. `in_stop`: a gone rank of which we know nothing has not done its part, and a send
    to a gone rank that has kept the GPU busy so long was not buffered.
    """
    held = replay.holds_of_threads(sightings, gone, gone if in_stop else ())
    whole = {rank: holds for rank, holds in held.items() if rank in still and all(holds)}

    def is_stuck(hold: Hold | None) -> bool:
        return hold is not None and (hold.is_final or not frozen.isdisjoint(hold.awaited))

    while True:
        frozen = replay.doomed({rank: holds[0] for rank, holds in whole.items() if holds[0]})
        if not (moving := [rank for rank in frozen if not all(map(is_stuck, whole[rank]))]):
            break
        for rank in moving:
            del whole[rank]
    waits = {r: tuple(h if is_stuck(h) else None for h in holds) for r, holds in held.items()}
    return Proof(waits, frozen)
