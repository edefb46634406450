"""Who waits for whom: plays out the operations that the ranks have begun, as far as they can go.

An operation starts once its streams have come to it, and ends once the peers that it needs have
started theirs. What is left over is held up for as long as no rank does anything new. The verdict
on a hang, the picture and the stop all use this. Its time is linear in what the ranks have listed.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import NamedTuple

from ..._protocol.groups import UNCOUNTED, GroupKey
from ..._protocol.sightings import (
    BARRIER,
    INIT,
    NATIVE,
    NEW_GROUP,
    RECV,
    SEND,
    UNKNOWN_SIZE,
    Operation,
    Sighting,
)

_Part = tuple[int, int]  # a rank, and an index of its operations
_NCCL_BARRIER = "all_reduce", 4  # what it is made of


class Hold(NamedTuple):
    """Why one rank cannot go on."""

    operation: Operation  # its peer is a rank of the job here, not a seat
    awaited: tuple[int, ...]
    differs: bool = False  # those have come, but with another operation
    is_final: bool = False  # one of them is gone, and has not done its part


def holds(
    sightings: Mapping[int, Sighting | None], suspects: Collection[int] = ()
) -> dict[int, Hold]:
    """The ranks that are held up. `sightings` has each rank of the job, with None if it is unknown.

    An unknown rank is taken to have done all that is needed of it, unless it is among the
    `suspects`.
    """
    replay = _Replay(sightings, tuple(sorted(suspects)), ())
    found = ((rank, replay.hold_of(rank, each.behind)) for rank, each in replay.ranks.items())
    return {rank: hold for rank, hold in found if hold}


def holds_of_threads(
    sightings: Mapping[int, Sighting | None], gone: Collection[int], suspects: Collection[int]
) -> dict[int, tuple[Hold | None, ...]]:
    """The same for each waiting thread, the main one first.

    A send that NCCL may have buffered is taken to end, unless its receiver is a gone suspect.
    """
    replay = _Replay(sightings, tuple(sorted(suspects)), gone)
    return {
        rank: tuple(replay.hold_of(rank, behind) for behind in (each.behind, *each.threads))
        for rank, each in replay.ranks.items()
    }


def awaited_by(held: Iterable[Hold]) -> set[int]:
    """Ranks that wait alike share one tuple, which is read once."""
    return set().union(*{id(hold.awaited): hold.awaited for hold in held}.values())


def doomed(held: Mapping[int, Hold]) -> set[int]:
    """Those that wait for a rank that is gone, or in a cycle, or for one of these."""
    waiters: dict[object, list[int]] = defaultdict(list)  # by the id of a shared tuple
    for rank, hold in held.items():
        waiters[id(hold.awaited), hold.is_final].append(rank)
    among: dict[int, list[object]] = defaultdict(list)
    left: Counter[object] = Counter()
    for key, (first, *_) in waiters.items():
        left[key] += held[first].is_final
        for rank in held[first].awaited:
            if rank in held:
                among[rank].append(key)
                left[key] += 1
    stuck, hopeful = set(held), [key for key in waiters if not left[key]]
    while hopeful:
        for rank in waiters[hopeful.pop()]:
            stuck.remove(rank)
            for key in among[rank]:
                left[key] -= 1
                hopeful += [key] * (not left[key])
    return stuck


class _Group:
    """How far its members have got."""

    def __init__(self, key: GroupKey, counts: Mapping[int, int], suspects: tuple[int, ...]) -> None:
        self.counts = counts
        self.lowest = min((count for count in counts.values() if count != UNCOUNTED), default=0)
        self.slowest = tuple(sorted(rank for rank in counts if counts[rank] == self.lowest))
        unknown = suspects if len(counts) < key.size else ()
        self.suspects = tuple(rank for rank in unknown if rank not in counts)
        self.native: list[tuple[int, int, int]] = []  # a rank, and its range


class _Meeting:
    """One collective, or one message."""

    def __init__(self) -> None:
        self.parts: dict[int, int] = {}  # by rank: the index of its operation
        self.unstarted: set[int] = set()
        self.absent: tuple[int, ...] = ()
        self.camps: dict[object, list[int]] = {}  # if they disagree: the ranks of each kind
        self.is_final: bool | None = None
        self.explained: dict[object, tuple[int, ...]] = {}


class _Replay:
    def __init__(
        self,
        sightings: Mapping[int, Sighting | None],
        suspects: tuple[int, ...],
        gone: Collection[int],
    ) -> None:
        known = {rank: each for rank, each in sightings.items() if each is not None}
        self._size, self._suspects, self._gone = len(sightings), suspects, gone
        self._is_suspect = frozenset(suspects).__contains__
        self._seated = {each.seat: rank for rank, each in known.items() if each.seat is not None}
        self._unseated = tuple(sorted(rank for rank, each in known.items() if each.seat is None))
        # With two worlds in one job, equal seats and groups would be taken for the same.
        self.ranks = known if len(self._seated) + len(self._unseated) == len(known) else {}
        self._latecomers = tuple(r for r in self._unseated if not known[r].operations) + suspects
        self._groups = self._list_groups()
        self._surplus = self._count_unclaimed()
        self._meetings: dict[object, _Meeting] = defaultdict(_Meeting)
        self._at = {rank: list(self._join(rank, each)) for rank, each in self.ranks.items()}
        for meeting in self._meetings.values():
            self._assess(meeting)
        self._ended: set[_Part] = set()
        self._play()

    def _is_whole_job(self, key: GroupKey) -> bool:
        """Then a rank that has made no group yet is a member too."""
        return key.name == "0" and key.size == self._size

    def _list_groups(self) -> dict[GroupKey, _Group]:
        counts: dict[GroupKey, dict[int, int]] = defaultdict(dict)
        for rank, each in self.ranks.items():
            named = [*(op.group for op in each.operations), *(key for key, *_ in each.native)]
            for key, count in (dict.fromkeys(named, UNCOUNTED) | each.counts).items():
                counts[key][rank] = count
        for key in filter(self._is_whole_job, counts):
            counts[key] |= dict.fromkeys(self._unseated, 0)
        members = {
            key: seats for each in self.ranks.values() for key, seats in each.members.items()
        }
        # An unknown rank's seat is taken to be its own number.
        suspects = {key: tuple(filter(self._is_suspect, seats)) for key, seats in members.items()}
        groups = {
            key: _Group(key, each, suspects.get(key, self._suspects))
            for key, each in counts.items()
        }
        for rank, each in self.ranks.items():
            for key, after, last in each.native:
                groups[key].native.append((rank, after, last))
        return groups

    def _rank_at(self, key: GroupKey, seat: int | None) -> int | None:
        if seat is None or seat in self._seated:
            return None if seat is None else self._seated[seat]
        is_unseated = (
            self._is_whole_job(key) and seat in self.ranks and self.ranks[seat].seat is None
        )
        return seat if is_unseated or self._is_suspect(seat) else None

    def _count_unclaimed(self) -> Counter[tuple[GroupKey, int | None]]:
        """By receiver: the messages that are left for its receives from any rank."""
        surplus: Counter[tuple[GroupKey, int | None]] = Counter()
        for each in self.ranks.values():
            for (key, name, seat), count in each.messages.items():
                if name == SEND and (receiver := self._seated.get(seat or 0)) is not None:
                    claimed = self.ranks[receiver].messages.get((key, RECV, each.seat), 0)
                    surplus[key, seat] += max(0, count - claimed)
        return surplus

    def _join(self, rank: int, sighting: Sighting) -> Iterable[_Meeting]:
        for index, each in enumerate(sighting.operations):
            route: object = None
            if each.is_message:
                route = (sighting.seat, each.peer)[:: 1 if each.name == SEND else -1]
            meeting = self._meetings[each.group, each.number, route]
            if rank in meeting.parts:  # its threads have raced for one number
                meeting = self._meetings[rank, index]
            meeting.parts[rank] = index
            meeting.unstarted.add(rank)
            yield meeting

    def _assess(self, meeting: _Meeting) -> None:
        parts = {rank: self.ranks[rank].operations[i] for rank, i in meeting.parts.items()}
        rank, first = next(iter(parts.items()))
        if first.name == INIT:
            if self._is_whole_job(first.group):
                meeting.absent, meeting.camps = self._latecomers, self._by_port(parts)
            return
        if first.name == NEW_GROUP:
            meeting.absent = self._yet_to_make(first.group, self.ranks[rank])
            return
        group = self._groups[first.group]
        if first.is_message:
            meeting.absent = self._other_end_if_absent(self.ranks[rank], first)
        else:
            behind = (r for r in self._gone if 0 <= group.counts.get(r, -1) < first.number)
            lost = (*behind, *(rank for rank in group.suspects if rank in self._gone))
            meeting.absent = lost or (
                group.slowest if group.lowest < first.number else group.suspects
            )
        camps = defaultdict(list)
        is_sized = all(each.size != UNKNOWN_SIZE for each in parts.values() if each.name != BARRIER)
        for rank, each in parts.items():
            if each.name != NATIVE:
                camps[_kind(each, is_sized)].append(rank)
        # Native code makes no barrier. And in Gloo, which is at rest, a match would have ended.
        named = (each.name for each in parts.values() if each.name and not each.is_message)
        if any(name == BARRIER or first.group.backend == "gloo" for name in named):
            natives = [rank for rank, after, last in group.native if after < first.number <= last]
            camps |= {NATIVE: natives} if natives else {}
        meeting.camps = camps if len(camps) > 1 else {}

    def _by_port(self, ranks: Iterable[int]) -> dict[object, list[int]]:
        """If those differ, and each rank has taken its own seat and so needs all the others."""
        camps: dict[object, list[int]] = defaultdict(list)
        for rank in ranks:
            entrance = self.ranks[rank].entrance
            if not (entrance and entrance.seat == rank and entrance.place.startswith("port ")):
                return {}
            camps[entrance.place].append(rank)
        return camps if len(camps) > 1 else {}

    def _yet_to_make(self, key: GroupKey, own: Sighting) -> tuple[int, ...]:
        def has_come(each: Sighting) -> bool:
            keys = (*each.counts, *(op.group for op in each.operations))
            return any(other.name == key.name for other in keys)

        seats = own.members.get(key) or range(key.size * (key.size == self._size))
        members = (rank for seat in seats if (rank := self._rank_at(key, seat)) is not None)
        return tuple(r for r in members if r not in self.ranks or not has_come(self.ranks[r]))

    def _other_end_if_absent(self, own: Sighting, message: Operation) -> tuple[int, ...]:
        key, group = message.group, self._groups[message.group]
        if message.peer is None:
            if self._surplus[key, own.seat] >= message.number:
                return ()
            is_known = len(group.counts) + len(group.suspects) >= key.size
            others = (rank for rank in group.counts if self.ranks[rank] is not own)
            return tuple(sorted((*others, *group.suspects))) if is_known else ()
        if (peer := self._rank_at(key, message.peer)) is None:
            return ()
        if peer not in self.ranks:
            return (peer,)
        made = self.ranks[peer].messages
        count = made.get((key, RECV if message.name == SEND else SEND, own.seat), 0)
        count += made.get((key, RECV, None), 0) if message.name == SEND else 0
        is_absent = count < message.number and group.counts.get(peer) != UNCOUNTED
        return (peer,) if is_absent else ()

    def _play(self) -> None:
        gates: Counter[_Part] = Counter()  # the streams that have yet to come to it
        runs = []
        for rank, each in self.ranks.items():
            for steps in each.streams:
                gates.update((rank, step) for step in steps if step >= 0)
                runs.append((rank, iter(steps)))
        paused: dict[_Part, list[tuple[int, Iterator[int]]]] = defaultdict(list)
        parts = ((rank, i) for rank, meetings in self._at.items() for i in range(len(meetings)))
        starting = [part for part in parts if part not in gates]
        while starting or runs:
            if starting:
                for part in self._start(*starting.pop()):
                    self._ended.add(part)
                    runs += paused.pop(part, ())
                continue
            rank, run = runs.pop()
            for step in run:
                if step >= 0:
                    gates[rank, step] -= 1
                    starting += [(rank, step)] * (not gates[rank, step])
                elif (rank, ~step) not in self._ended:
                    paused[rank, ~step].append((rank, run))
                    break

    def _start(self, rank: int, index: int) -> list[_Part]:
        """Return what ends by that."""
        meeting, own = self._at[rank][index], self.ranks[rank].operations[index]
        meeting.unstarted.remove(rank)
        is_root = own.peer == self.ranks[rank].seat
        parts = meeting.parts.items() if is_root or not meeting.unstarted else [(rank, index)]
        return [part for part in parts if self._can_end(meeting, *part)]

    def _can_end(self, meeting: _Meeting, rank: int, index: int) -> bool:
        each = self.ranks[rank].operations[index]
        if rank in meeting.unstarted:
            return False
        if each.needs == "nobody":
            lost = (peer in self._gone and self._is_suspect(peer) for peer in meeting.absent)
            return not (each.is_message and any(lost))
        if each.needs == "all" or each.is_message:
            return not (meeting.absent or meeting.unstarted or meeting.camps)
        root = self._rank_at(each.group, each.peer)
        counts = self._groups[each.group].counts
        is_behind = root is not None and root in counts and 0 <= counts[root] < each.number
        return not (is_behind or root in meeting.unstarted or meeting.camps)

    def hold_of(self, rank: int, behind: tuple[int, ...]) -> Hold | None:
        own, meetings = self.ranks[rank], self._at[rank]
        if all((rank, index) in self._ended for index in behind):
            return None
        # What it waits for may itself be queued behind an earlier one.
        indexes = (*behind, *range(len(meetings)))
        running = (i for i in indexes if rank not in meetings[i].unstarted)
        if (index := next((i for i in running if (rank, i) not in self._ended), None)) is None:
            return None
        each, meeting = own.operations[index], meetings[index]
        each = each._replace(peer=self._rank_at(each.group, each.peer))
        if each.name == NATIVE and meeting.absent:  # only the last of them is listed
            each = each._replace(number=min(each.number, self._groups[each.group].lowest + 1))
        if meeting.is_final is None:  # a receive from any rank needs only one of them
            needs = all if each.is_message else any
            meeting.is_final = bool(meeting.absent) and needs(
                r in self._gone for r in meeting.absent
            )
        if meeting.camps and not meeting.is_final:
            return Hold(each, _opponents(meeting, rank), True)
        if not meeting.absent and None not in meeting.explained:
            meeting.explained[None] = tuple(sorted(meeting.unstarted))
        return Hold(each, meeting.absent or meeting.explained[None], False, meeting.is_final)


def _kind(each: Operation, is_sized: bool) -> object:
    """That on which the ranks of a meeting must agree."""
    is_nccl = each.group.backend == "nccl"
    if each.is_message:
        return (each.size if is_sized else None) if is_nccl else each.tag
    name, size = _NCCL_BARRIER if is_nccl and each.name == BARRIER else (each.name, each.size)
    return name, size if is_sized else None, each.peer


def _opponents(meeting: _Meeting, rank: int) -> tuple[int, ...]:
    if not meeting.explained:
        everyone = [each for camp in meeting.camps.values() for each in camp]
        largest = max(meeting.camps.values(), key=len)
        # The odd ones out all wait for the majority, so that this stays linear in many camps.
        others = tuple(sorted(set(everyone) - set(largest)))
        meeting.explained = {None: tuple(sorted(largest)), **dict.fromkeys(largest, others)}
    return meeting.explained.get(rank, meeting.explained[None])
