"""Which ranks wait in vain during a stop, and which work must be spared.

A rank waits for the peers that are behind it. Counts show that for collectives, also where a peer
has died or was interrupted. The replay adds NCCL's messages, the order on its streams, and ranks
whose clean-ups wait for each other in Gloo.
"""

from collections import Counter
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from .._protocol.groups import UNCOUNTED, Counts, GroupKey, Groups, of_backend
from .._protocol.messages import Progress
from . import replay
from .state import Peer

_BARRIERS = ("barrier", "monitored_barrier")


def _slowest(peers: Iterable[Counts]) -> Counts:
    """How far each group gets without these peers' help."""
    lowest: Counts = {}
    for counts in peers:
        for key, count in counts.items():
            lowest[key] = min(count, lowest.get(key, count))
    return lowest


def _is_ahead(counts: Counts, of: Counts, key: GroupKey) -> bool:
    return of.get(key, UNCOUNTED) != UNCOUNTED and counts.get(key, 0) > of[key]


def _has_left(peer: Peer, at_exit: bool) -> bool:
    """To a rank that is `at_exit`, a peer has not while its own exit handlers are still to end."""
    return peer.progress.left and not (at_exit and peer.alive and peer.progress.exiting)


def _doomed(peers: Sequence[Peer], at_exit: bool) -> dict[int | None, GroupKey]:
    """By seat: the group of an NCCL operation that can never end."""
    sightings = {index: each.sighting for index, (_, each, _) in enumerate(peers)}
    blocked = {i: s for i, s in sightings.items() if s and s.blocked and peers[i].alive}
    blocked = {i: each for i, each in blocked.items() if peers[i].progress.exiting == at_exit}
    if not blocked:
        return {}
    gone = {i for i, peer in enumerate(peers) if _has_left(peer, at_exit) or not peer.alive}
    held = replay.holds(sightings, gone=gone)
    held = {i: held[i] for i in blocked if i in held and held[i].operation.group.backend == "nccl"}
    return {blocked[i].seat: held[i].operation.group for i in replay.doomed(held, gone)}


def _deadlocked(peers: Sequence[Peer]) -> dict[int | None, GroupKey]:
    """By seat: the Gloo group in which it waits for a rank that waits for it in turn."""
    if not all(each.rests_in or each.left for alive, each, _ in peers if alive):
        return {}  # one that works may yet free them: Ctrl-C can have left a ledger wrong
    resting = {i: each.rests_in if alive else None for i, (alive, each, _) in enumerate(peers)}
    seats = {index: each.seat for index, each in resting.items() if each}
    held = replay.holds(resting)
    doomed = replay.doomed(held, ())
    # One that merely waits for those is spared, since they may come once they are freed.
    awaited = replay.awaited_by(held[index] for index in doomed)
    return {seats[index]: held[index].operation.group for index in doomed & awaited}


def _is_under_way(peer: Peer) -> bool:
    rank = peer.progress
    needs_peers = rank.call or rank.inside or rank.busy or rank.rests_in
    return (peer.alive or rank.left) and peer.listens and not (rank.waiting and needs_peers)


class Activity(NamedTuple):
    """What goes on in the whole job, and must not be cut short."""

    used: Groups  # by threads
    threads: bool
    saving: bool
    mains: bool  # a main thread that still has its groups is not blocked in one

    @staticmethod
    def of(peers: Sequence[Peer]) -> "Activity":
        live = [each for alive, each, _ in peers if alive]
        members = (each for each in live if each.counts and not each.left)
        return Activity(
            frozenset().union(*(each.used for each in live)),
            any(each.threads for each in live),
            any(each.saving for each in live),
            any(not (each.waiting and (each.inside or each.busy)) for each in members),
        )


class Stranding:
    """A rank is stranded when it waits for a collective that a peer will never enter."""

    def __init__(self, peers: Sequence[Peer]) -> None:
        present = [each for alive, each, _ in peers if alive or each.left]
        self._vanished = len(present) < len(peers)
        # One that has vanished may never have said which groups it was in.
        self._members = Counter(key for each in present for key in each.counts)
        self._slowest = _slowest(each.counts for _, each, _ in peers)
        self._left = {
            at_exit: _slowest(peer.progress.counts for peer in peers if _has_left(peer, at_exit))
            for at_exit in (False, True)
        }
        self._interrupted = _slowest(each.interrupted or {} for _, each, _ in peers)
        self._blocked = [
            each.counts
            for alive, each, _ in peers
            if alive and each.waiting and each.busy and len(each.counts) > 1
        ]
        self._doomed = _doomed(peers, at_exit=False) | _doomed(peers, at_exit=True)
        self._deadlocked = _deadlocked(peers)
        coming = [peer.progress for peer in peers if _is_under_way(peer)]
        self._under_way = _slowest(each.counts for each in coming)
        self._in_step = _slowest(each.counts for each in coming if each.interrupted is None)

    def may_be_joined(self, rank: Progress, activity: Activity) -> bool:
        """Whether a peer may yet come to the call in which the rank waits.

        One that the stop has thrown out of its step is expected only at a barrier, as in a
        `finally`. To wait for it in the step's collective would delay this rank's own save.
        """
        if not rank.waiting or (activity.used and not activity.threads):
            return False  # a save whose threads only wait may need this rank, and its peer the save
        coming = self._under_way if rank.call in _BARRIERS else self._in_step
        groups = rank.inside
        if not groups and not self.groups_of(rank):  # in DDP's backward, a Work or a GPU read
            groups = frozenset(key for key in coming if _is_ahead(rank.counts, coming, key))
        left = self._left[rank.exiting]
        is_whole = not any(key in left or self._has_lost_one(key) for key in groups)
        return is_whole and not groups.isdisjoint(coming)

    def groups_of(self, rank: Progress) -> Groups:
        """Those in which the rank's main thread is stranded."""
        if not rank.waiting:
            return frozenset()
        # A wait for NCCL shows later, at any read, so the frames say nothing of its group.
        keys = of_backend("nccl", rank.counts) | (rank.inside or frozenset(rank.counts))
        return frozenset(key for key in keys if self._is_stranded(rank, key))

    def suspects(self, rank: Progress) -> Groups:
        """The groups in which the rank's main thread may be waiting, if it waits at all."""
        ahead = (key for key in rank.counts if _is_ahead(rank.counts, self._slowest, key))
        return rank.inside or self.groups_of(rank).union(ahead)

    def gets_on(self, rank: Progress) -> bool:
        """Whether the rank does work that a cut or an abort would waste."""
        if not rank.works or rank.left:
            return False
        return not (rank.waiting and rank.busy) or not any(
            self._has_lost_one(key) or _is_ahead(rank.counts, self._slowest, key)
            for key in of_backend("nccl", rank.counts)
        )

    def _has_lost_one(self, key: GroupKey) -> bool:
        return self._vanished and self._members[key] < key.size

    def _is_stranded(self, rank: Progress, key: GroupKey) -> bool:
        left = self._left[rank.exiting]
        left_behind = self._has_lost_one(key) or _is_ahead(rank.counts, left, key)
        if key.backend != "nccl":
            # Gloo also counts sends and receives, so live ranks can differ with no fault.
            return left_behind or bool(
                rank.rests_in and self._deadlocked.get(rank.rests_in.seat) == key
            )
        # Ranks interrupted at the same point may go on to save together.
        reached = rank.counts if rank.interrupted is None else rank.interrupted
        overshot = _is_ahead(reached, self._interrupted, key)
        if rank.sighting and self._doomed.get(rank.sighting.seat) == key:
            return True
        return rank.busy and (left_behind or overshot or self._is_crossed(rank.counts, key))

    def _is_crossed(self, counts: Counts, key: GroupKey) -> bool:
        """Whether it waits for a peer that waits for it in another group."""
        return any(
            _is_ahead(counts, peer, key) and any(_is_ahead(peer, counts, other) for other in peer)
            for peer in self._blocked
        )
