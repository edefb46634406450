"""Notes each operation that the script's Python hands to a process group.

This runs inside every such call, so it only stores; `queued.py` reads. It keeps no tensor and no
Work alive, and a group's backend no longer than the group.

torch's flight recorder knows much the same. But it is off up to torch 2.9, leaves out Gloo's
messages and all of nccl2, and its dump asks CUDA while it holds the GIL, which can block for good.
"""

import sys
import threading
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import ref

from ..._protocol.groups import UNCOUNTED, GroupKey
from ..._protocol.sightings import RECV, SEND, UNKNOWN_SIZE
from ..._system.pristine import thread, time
from ..groups import communicators, gpu_work
from .sites import Site, Sites

_KEPT = 4096  # NCCL lets a rank queue about a thousand operations ahead
_ROOTED = ("broadcast", "reduce", "gather", "scatter")


class _Threads(dict[int, bool]):
    """Those that have made an operation, and whether each was beside the step."""

    def __missing__(self, ident: int) -> bool:
        return self.setdefault(ident, is_beside_the_step(ident))


class Book:
    """Of one backend of one group."""

    def __init__(self, key: GroupKey | None = None, backend: Any = None, group: Any = None) -> None:
        self.key = key  # None: it has no peers, or is neither NCCL nor Gloo
        self.is_nccl = key is not None and key.backend == "nccl"
        self.seats = communicators.seats(group) if key else []  # by rank in the group
        self.has_count = key is not None and communicators.count(backend) >= 0
        self.count = backend._get_sequence_number_for_group if self.has_count else int
        self.messages: dict[str, dict[int | None, int]] = {SEND: {}, RECV: {}}  # by peer
        self.surplus = 0  # what count() includes that is no collective, less what graphs replay
        self.named = 0  # the number of the last collective that was noted
        self.transfers = 0  # as NCCL's status numbers them: a whole batch is one
        self.tried: Entry | None = None  # Gloo refuses a message to a rank that has left
        self.options: object = None  # of the last call, or its timeout
        self.batch: list[Entry] | None = None
        self.threads = _Threads()
        self.sites = Sites()
        self.before_batch = 0  # its collectives
        self.is_ddps = False
        self.is_uncounted = False  # a CUDA graph replays its messages, or we have missed one
        self.is_renumbered = False  # by a graph or a batch, so NCCL's status has other numbers
        self.counts_messages = key is not None and communicators.counts_messages(key)


class Call(NamedTuple):
    """An Entry, with names. Making one of these in every call would take too long."""

    book: Book
    name: str
    size: int
    peer: int | None  # or root, by its rank in the group
    tag: int
    message: int  # its number on its route; 0 for a collective
    collectives: int  # the book's three numbers, before this call
    named: int
    transfers: int
    site: Site | None  # None for Gloo's messages, whose thread waits right there


Entry = tuple[Book, str, int, int | None, int, int, int, int, int, Site | None]
Method = Callable[..., Any]
# Entries that were handed over together and their Work; or no entries, for a wait for that Work.
Line = tuple[tuple[Entry, ...], "ref[Any] | None", int]

lines: deque[Line] = deque(maxlen=_KEPT)
timed: set[type] = set()  # the kinds of argument that give a timeout
replays = 0  # of CUDA graphs
_books: dict[int, tuple[Book, Book, "ref[Any]"]] = {}  # by the group's id: for CPU and GPU tensors
_stream: Callable[[], int] | None = None  # from the first use of NCCL
_capturing = gpu_work.capturing.data  # type: ignore[attr-defined]


def open_books(group: Any) -> tuple[Book, Book, "ref[Any]"]:
    if found := _books.get(number := id(group)):
        return found

    def close(_: object, books: dict[int, Any] = _books) -> None:
        for book in books.pop(number)[:2]:
            book.key, book.count = None, int

    made = {k.backend: Book(k, backend, group) for k, backend in communicators.keys(group).items()}
    other = next(iter(made.values()), None) or Book()
    own = made.get("gloo", other), made.get("nccl", other), ref(group, close)
    return _books.setdefault(number, own)  # another thread may have opened them meanwhile


def books() -> list[Book]:
    """Those of the live groups."""
    whole = filter(communicators.is_made, communicators.groups())
    found = (book for group in whole for book in open_books(group)[:2])
    return [book for book in dict.fromkeys(found) if book.key]


def has_nccl() -> bool:
    """Among the books that are open, which is much cheaper to ask than books()."""
    return any(book.is_nccl for _, book, _ in list(_books.values()))


def is_beside_the_step(ident: int) -> bool:
    """Whether that is a live thread that Python has started, as async_save's."""
    known = vars(threading)["_active"].get(ident)
    return type(known).__name__ not in ("NoneType", "_MainThread", "_DummyThread")


def collectives(book: Book) -> int:
    is_known = book.has_count and not book.is_uncounted and book.key not in communicators.miscounted
    return book.count() - book.surplus if is_known else UNCOUNTED


def position() -> object:
    """It changes with each operation, also one of native code's."""
    counts = [book.count() for each in list(_books.values()) for book in each[:2]]
    return lines[-1] if lines else None, counts


def uncounted() -> int:
    """The operations that are in no group's count."""
    return replays + sum(book.transfers for _, book, _ in list(_books.values()) if book.is_nccl)


def noting(name: str, sized: int | None, original: Method) -> Method:
    """Stands in for a group's method. `sized`: the argument whose size the ranks must agree on.

    It is one function, since each call would add a tenth to its time.
    """
    at = 1 if name == "gather" else sized or 0  # which has no output, except on its root
    is_message, is_rooted = name in (SEND, RECV), name in _ROOTED
    find, note, get_frame = _books.get, lines.append, sys._getframe
    get_thread = thread.get_ident

    def operation(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        entry: Entry | None
        try:
            book, on_gpu, _ = find(id(group)) or open_books(group)
            first = args[at] if args else kwargs["opts"]
            while type(first) is list:
                first = first[0]
            if book is not on_gpu and first.device.type == "cuda":
                book = on_gpu
            size = UNKNOWN_SIZE if sized is None else first.nbytes
            peer, tag, message, stream = None, 0, 0, 0
            if is_message:
                routes = book.messages[name]
                peer, tag = (None, 0) if sized is None else args[1:]
                message = routes.get(peer, 0) + 1
            elif is_rooted:
                peer = getattr(args[-1], "rootRank", None)
            site = book.sites.find(get_frame(1)) if book.is_nccl or not is_message else None
            if book.is_nccl:
                stream = (_stream or _follow_streams(first))()
                if _capturing:
                    is_captured = sys.modules["torch.cuda"].is_current_stream_capturing()
                    book.is_uncounted |= is_message or not is_captured
            number = book.count() - book.surplus
            entry = book, name, size, peer, tag, message, number, book.named, book.transfers, site
            book.tried = entry
            last = kwargs.get("opts", kwargs.get("timeout")) if kwargs else args[-1]
            book.options = last if type(last) in timed else None
            book.threads[get_thread()]  # the first look makes a note
        except Exception:  # odd arguments are for torch to refuse
            entry = None
            if is_message:
                open_books(group)[1].is_uncounted = True
        work = original(group, *args, **kwargs) if kwargs else original(group, *args)
        if entry is None or (_capturing and book.is_nccl):
            return work
        # First, since Ctrl-C can land in that call, and the rest must be noted whole or not at all.
        line = (entry,), None if work is None else ref(work), stream
        if message:
            routes[peer] = message
            book.surplus += book.counts_messages
            book.transfers += not book.batch
        elif site:
            book.named = number + 1
            site.name, site.first, site.calls = name, site.first or number + 1, site.calls + 1
        if book.batch is None:
            note(line)
        else:
            book.batch.append(entry)
        return work

    return operation


def noting_waits(original: Method) -> Method:
    """Stands in for Work.wait. In Gloo its frame is all that is needed."""
    clock = time.monotonic

    def wait(work: Any, /, *args: Any, **kwargs: Any) -> Any:
        began = clock()  # noqa: F841  calls.py reads it
        result = original(work, *args, **kwargs) if args or kwargs else original(work)
        if _stream:
            lines.append(((), ref(work), _stream()))
        return result

    return wait


def begin_batch(group: Any) -> None:
    book = open_books(group)[1]
    book.batch, book.before_batch = [] if book.is_nccl else None, book.count() - book.surplus


def take_batch(group: Any) -> tuple[Entry, ...]:
    book = open_books(group)[1]
    entries, book.batch = book.batch, None
    return tuple(entries or ())


def end_batch(entries: tuple[Entry, ...], work: Any) -> None:
    if entries:
        line = _renumbered(entries), None if work is None else ref(work), (_stream or int)()
        lines.append(line)


def _renumbered(entries: tuple[Entry, ...]) -> tuple[Entry, ...]:
    """Before nccl2, torch counts a batch's collectives as one. A peer may make them one by one."""
    if all(entry[5] for entry in entries):
        return entries
    calls, book = list(map(Call._make, entries)), entries[0][0]
    number, named = book.before_batch, calls[0].named
    for index, call in enumerate(calls):
        calls[index] = call._replace(collectives=number, named=named)
        if not call.message:
            named = number = number + 1
    book.is_renumbered |= book.count() - book.surplus != number
    book.surplus, book.named = book.count() - number, number
    return tuple(calls)


def _follow_streams(first: Any) -> Callable[[], int]:
    """That reads a variable of the thread's. It does not call CUDA."""
    global _stream
    if not getattr(first, "is_cuda", False):  # a barrier's options
        return int
    _stream = partial(sys.modules["torch"]._C._cuda_getCurrentRawStream, first.get_device())
    return _stream
