"""Reads the ledger: which operations may be open, in what order, and which hold up the main thread.

Where it cannot tell, it errs towards an operation that can end, and so away from a deadlock.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from types import FrameType
from typing import Any, Literal
from weakref import ref

from ..._protocol import frames
from ..._protocol.groups import UNCOUNTED, GroupKey
from ..._protocol.sightings import INIT, NATIVE, NEW_GROUP, SEND, Operation, Sighting
from ..current import CurrentRank
from ..groups import communicators
from ..groups.communicators import Status
from . import blocking, clues, history, ledger
from .blocking import Block
from .ledger import Book, Call

_ENDS = 64  # of a longer queue, so many of the oldest and of the newest are listed
_SMALL_GROUP = 64  # if every member listed a large one, a job's lists would grow as its square
_ABANDONED = 8  # of a Gloo group's last collectives, so many may have lost their Work to a stop
_FSDPS = {
    "all_gather": "FSDP's all_gather of weights",
    "reduce_scatter": "FSDP's reduce_scatter of gradients",
}
_FROM_ROOT = ("broadcast", "scatter")


def sight(
    rank: CurrentRank,
    block: Block | None,
    status: Mapping[GroupKey, Status],
    works: Iterable[Any] = (),
    for_a_verdict: bool = False,
) -> Sighting:
    """With no `block`, the main thread may move. `works` are those that other threads await."""
    where = frames.where(frames.stack_of(top := blocking.main_frame(rank)))
    if block and block.entrance:
        init = Operation(GroupKey("", "0", 0, block.entrance.size), INIT, 1)
        sighting = Sighting(operations=(init,), behind=(0,), blocked=True, where=where)
        return sighting._replace(entrance=block.entrance)
    if (seat := communicators.own_seat()) is None:
        return Sighting(where=where)
    queue = _Queue(seat, status, top)
    queue.read_ledger(_ABANDONED * rank.stopping)
    behind = queue.behind(block or Block(gpu="stream"))
    if for_a_verdict and block and block.gpu == "stream":
        behind = queue.surely_before_a_read(behind)
    return Sighting(
        seat,
        queue.counts,
        queue.messages,
        tuple(queue.native),
        tuple(queue.operations),
        tuple(map(tuple, queue.streams.values())),
        tuple(sorted(behind)),
        bool(block and behind),
        where,
        queue.members,
        tuple(tuple(queue.behind_work(work)) for work in works),
    )


def last_words(rank: CurrentRank) -> Sighting:
    """For a rank that is ending its groups: as if it still waited for its last Gloo operations."""
    if (seat := communicators.own_seat()) is None:
        return Sighting()
    queue = _Queue(seat, {}, None)
    made = [entry for entries, _, _ in list(ledger.lines) for entry in entries]
    tried = [book.tried for book in ledger.books() if book.tried]
    latest: dict[object, Call] = {}  # of each route, and of each group's collectives
    for call in (Call(*entry) for entry in reversed([*made, *tried])):
        latest.setdefault((call.book, call.message and (call.name, call.peer)), call)
    on_gloo = (call for call in latest.values() if not call.book.is_nccl)
    behind = [queue.add(call) for call in on_gloo if queue.is_counted(call.book)]
    behind += queue.add_native(is_nccl=False)
    where = frames.where(frames.stack_of(blocking.main_frame(rank)))
    sighting = Sighting(seat, queue.counts, queue.messages, where=where, history=history.read())
    last = tuple(queue.operations)
    return sighting._replace(operations=last, behind=tuple(behind), members=queue.members)


def on_nccl() -> Sighting | None:
    """Only the counts, which are cheap to take."""
    queue = _Queue(seat := communicators.own_seat() or 0, {}, None)
    counts = {key: count for key, count in queue.counts.items() if key.backend == "nccl"}
    messages = {route: count for route, count in queue.messages.items() if route[0] in counts}
    return Sighting(seat, counts, messages) if counts else None


def small_groups() -> dict[GroupKey, tuple[int, ...]]:
    """The members of the newest."""
    books = [book for book in ledger.books() if len(book.seats) <= _SMALL_GROUP][-_SMALL_GROUP:]
    return {book.key: tuple(book.seats) for book in books if book.key}


def have_no_work(backends: list[Any]) -> bool:
    """Whether it is known that these NCCL backends have finished all that they were given."""
    keyed = (each for group in communicators.groups() for each in communicators.keys(group).items())
    wanted = {key for key, backend in keyed if key.backend == "nccl" and backend in backends}
    status = communicators.nccl_status()
    return all(
        not (book.transfers or book.is_renumbered)
        and 0 <= ledger.collectives(book) <= status.get(book.key, Status(0, 0)).ended
        for book in ledger.books()
        if book.key in wanted
    )


class _Queue:
    def __init__(self, seat: int, status: Mapping[GroupKey, Status], top: FrameType | None) -> None:
        self._seat, self._top = seat, top
        self._books = {book: book.key for book in ledger.books() if book.key}
        self._status = {
            k: status.get(k) for book, k in self._books.items() if not book.is_renumbered
        }
        self.counts = {key: ledger.collectives(book) for book, key in self._books.items()}
        self._named = {book: book.named for book in self._books}
        self.messages = {
            (key, name, None if peer is None else book.seats[peer]): count
            for book, key in self._books.items()
            for name, routes in book.messages.items()
            for peer, count in list(routes.items())
        }
        self._lines = list(ledger.lines)  # which keeps the weak references, and so their ids
        self.members: dict[GroupKey, tuple[int, ...]] = {}
        self.native: list[tuple[GroupKey, int, int]] = []
        self.operations: list[Operation] = []
        self.streams: dict[object, list[int]] = defaultdict(list)
        self._of_work: dict[int, list[int]] = {}  # by the id of its weak reference
        self._awaited: set[int] = set()  # by a stream
        self._on_default_stream: set[int] = set()  # awaited by that one

    def read_ledger(self, abandoned: int) -> None:
        lines = self._lines
        open_calls = {}
        for index, (entries, work, _) in enumerate(lines):
            calls = (Call(*entry) for entry in entries if self.is_counted(entry[0]))
            is_dropped = work is None or work() is None
            if found := [c for c in calls if not self._has_ended(c, is_dropped, abandoned)]:
                open_calls[index] = found
        for index in list(open_calls)[_ENDS:-_ENDS]:
            del open_calls[index]
        for index, (entries, work, stream) in enumerate(lines):
            if index in open_calls:
                self._hand_over(open_calls[index], work, stream)
            elif not entries and id(work) in self._of_work:
                self._await(self._of_work[id(work)], stream)

    def is_counted(self, book: Book) -> bool:
        return book in self._books and self.counts[self._books[book]] != UNCOUNTED

    def _has_ended(self, call: Call, is_dropped: bool, abandoned: int) -> bool:
        if not call.book.is_nccl:  # or else nobody can wait for it any more
            since = self.counts[self._books[call.book]] - call.collectives
            return is_dropped and (bool(call.message) or not 0 < since <= abandoned)
        status = self._status.get(self._books[call.book])
        if call.message or status is None:  # messages on other routes may have overtaken it
            return False
        # A number that may be a message's proves nothing: a later one can overtake it too.
        return status.ended > max(call.collectives, call.book.transfers)

    def _is_open(self, call: Call) -> bool:
        """Whether NCCL's status proves it, although that mixes two numberings."""
        book, key = call.book, self._books[call.book]
        status, newest = self._status.get(key), (self.counts[key], book.transfers)
        if status is None or status.queued not in newest:
            return False
        since = zip((call.collectives, call.transfers), newest, strict=True)
        return not any(before < status.ended <= now for before, now in since)

    def _hand_over(self, calls: list[Call], work: "ref[Any] | None", stream: int) -> None:
        indexes = self._of_work[id(work)] = [self.add(call) for call in calls]
        first = calls[0]
        if first.book.is_nccl:
            self.streams[stream] += indexes
            # A communicator runs one kernel at a time. Single messages may have one for each peer.
            peer = first.peer if first.message and len(calls) == 1 else None
            self.streams[first.book, peer] += [*indexes, *(~index for index in indexes)]
        if work is None:
            self._await(indexes, stream)

    def _await(self, indexes: list[int], stream: int) -> None:
        self.streams[stream] += (~index for index in indexes)
        self._awaited.update(indexes)
        self._on_default_stream.update(() if stream else indexes)

    def add(self, call: Call, has_returned: bool = True) -> int:
        book, key = call.book, call.book.key
        assert key is not None
        peer = None if call.peer is None else book.seats[call.peer]
        needs: Literal["all", "peer", "nobody"] = "peer" if call.message else "all"
        if book.is_nccl and peer is not None and has_returned and not self._is_open(call):
            needs = self._least_need(call, peer)
        if call.named < call.collectives and not call.message:
            self.native.append((key, call.named, call.collectives))
        self._name_members(book, key)
        number = call.message or call.collectives + 1
        each = Operation(key, call.name, number, call.size, peer, int(call.tag), needs)
        if call.site:  # in Gloo the main thread's own line is that of the wait
            role = _FSDPS.get(call.name, f"FSDP's {call.name}") * call.site.is_fsdps
            each = each._replace(where=call.site.where * book.is_nccl, role=role)
        self.operations.append(each)
        return len(self.operations) - 1

    def _name_members(self, book: Book, key: GroupKey) -> None:
        if key.size <= _SMALL_GROUP:
            self.members[key] = tuple(book.seats)

    def _least_need(self, call: Call, peer: int) -> Literal["all", "peer", "nobody"]:
        if call.message:
            return "nobody" if call.name == SEND else "peer"
        if call.name in _FROM_ROOT:
            return "nobody" if peer == self._seat else "peer"
        return "all" if peer == self._seat else "nobody"

    def add_native(self, is_nccl: bool) -> list[int]:
        """The last collective of each group, where that is native code's."""
        first = len(self.operations)
        for book, key in self._books.items():
            count, status = self.counts[key], self._status.get(key)
            has_ended = status is not None and not book.transfers and status.ended >= count
            if book.is_nccl == is_nccl and self._named[book] < count and not has_ended:
                self.native.append((key, self._named[book], count))
                self._on_default_stream.update([len(self.operations)] * book.is_ddps)
                role = clues.ddps_work(self._top, is_nccl, book.is_ddps)
                self.operations.append(Operation(key, NATIVE, count, role=role))
                self._name_members(book, key)
        return list(range(first, len(self.operations)))

    def behind(self, block: Block) -> Iterable[int]:
        on_gpu = {i for i, each in enumerate(self.operations) if each.group.backend == "nccl"}
        unreturned = [self._add_unreturned(c) for c in block.calls if self.is_counted(c.book)]
        native_nccl, native_gloo = self.add_native(is_nccl=True), self.add_native(is_nccl=False)
        if block.calls:
            return unreturned
        if block.work is not None:
            return self.behind_work(block.work)
        if block.new_group:
            name, seats = block.new_group
            key = GroupKey("", name, hash(seats), len(seats))
            self.members |= {key: seats} if key.size <= _SMALL_GROUP else {}
            self.operations.append(Operation(key, NEW_GROUP, 1))
            return [len(self.operations) - 1]
        behind = native_gloo if block.native else []
        if block.gpu:
            behind += [*native_nccl, *(on_gpu if block.gpu == "device" else self._awaited & on_gpu)]
        return behind

    def surely_before_a_read(self, behind: Iterable[int]) -> list[int]:
        """A read waits for one stream. Of native code's collectives, only DDP's are sure to be
        awaited: a functional one may be awaited much later."""
        sure = () if clues.may_be_on_a_side_stream(self._top) else self._on_default_stream
        return [i for i in behind if i in sure or self.operations[i].group.backend != "nccl"]

    def behind_work(self, work: Any) -> Iterable[int]:
        return self._of_work.get(id(ref(work)), ())

    def _add_unreturned(self, call: Call) -> int:
        index = self.add(call, has_returned=False)
        each = self.operations[index]
        if call.message:
            route = each.group, each.name, each.peer
            self.messages[route] = max(each.number, self.messages.get(route, 0))
        else:  # the count may have risen for it or not, and it is not native code's
            self.counts[each.group] = max(each.number, self.counts[each.group])
            self._named[call.book] = self.counts[each.group]
        return index
