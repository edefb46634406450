"""Tells a rank that waits in vain from one that is working.

A rank is stranded when it waits for a collective that a peer will never enter.
"""

from collections.abc import Sequence

from .._protocol.messages import Progress
from .state import Peer


class Horizon:
    """How far each group can still get, given the ranks that are gone or were interrupted."""

    def __init__(self, peers: Sequence[Peer]) -> None:
        self._vanished = any(not peer.alive and not peer.progress.left for peer in peers)
        self._left: dict[str, int] = {}
        self._interrupted: dict[str, int] = {}
        self._blocked = [
            peer.progress
            for peer in peers
            if peer.alive and peer.progress.waiting and len(peer.progress.counts) > 1
        ]
        for _, progress in peers:
            _lower(self._left, progress.counts if progress.left else {})
            _lower(self._interrupted, progress.interrupted or {})

    def stranded_in(self, rank: Progress) -> set[str]:
        """The backends, "nccl" or "gloo", in which the rank is stranded."""
        if not rank.waiting:
            return set()
        return {key.partition(":")[0] for key in rank.counts if self._is_stranded(rank, key)}

    def _is_stranded(self, rank: Progress, key: str) -> bool:
        count = rank.counts[key]
        left_behind = self._vanished or count > self._left.get(key, count)
        if not key.startswith("nccl"):
            # Gloo also counts sends and receives, so live ranks can differ with no fault.
            return left_behind
        # Ranks interrupted at the same point may go on to save together.
        reached = count if rank.interrupted is None else rank.interrupted.get(key, 0)
        overshot = reached > self._interrupted.get(key, reached)
        return rank.busy and (left_behind or overshot or self._is_crossed(rank, key))

    def _is_crossed(self, rank: Progress, key: str) -> bool:
        """Whether it waits for a peer that waits for it in another group."""
        return any(
            peer.busy
            and peer.counts.get(key, rank.counts[key]) < rank.counts[key]
            and any(count > rank.counts.get(other, count) for other, count in peer.counts.items())
            for peer in self._blocked
        )


def _lower(lowest: dict[str, int], counts: dict[str, int]) -> None:
    for key, count in counts.items():
        lowest[key] = min(count, lowest.get(key, count))
