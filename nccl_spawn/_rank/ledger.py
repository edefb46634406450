"""Notes each operation that the script's Python hands to a process group.

This runs inside every such call, so it only stores; `queued.py` reads. It keeps no tensor and no
Work alive, and a group's backend no longer than the group.

torch's flight recorder knows much the same. But it is off up to torch 2.9, leaves out Gloo's
messages and all of nccl2, and its dump asks CUDA while it holds the GIL, which can block for good.
"""

import sys
from collections import deque
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any, NamedTuple
from weakref import ref

from .._protocol.groups import GroupKey
from .._protocol.sightings import UNKNOWN_SIZE
from . import communicators, gpu_work

_KEPT = 4096  # NCCL lets a rank queue about a thousand operations ahead


class Book:
    """Of one backend of one group."""

    def __init__(self, key: GroupKey | None = None, backend: Any = None, group: Any = None) -> None:
        self.key = key  # None: it has no peers, or is neither NCCL nor Gloo
        self.is_nccl = key is not None and key.backend == "nccl"
        self.seats = communicators.seats(group) if key else []  # by rank in the group
        self.has_count = key is not None and communicators.count(backend) >= 0
        self.count = backend._get_sequence_number_for_group if self.has_count else int
        self.messages: dict[tuple[str, int | None], int] = {}  # by name and rank in the group
        self.surplus = 0  # what count() includes that is no collective
        self.named = 0  # the number of the last collective that was noted
        self.transfers = 0  # as NCCL's status numbers them: a whole batch is one
        self.batch: list[Entry] | None = None
        self.is_replayed = False  # by a CUDA graph, which nothing counts
        self.counts_messages = key is not None and communicators.counts_messages(key)


class Call(NamedTuple):
    """An Entry, with names. Making one of these in every call would take too long."""

    book: Book
    name: str
    size: int
    address: Any  # a message's rank and tag, or a rooted collective's options
    collectives: int  # the book's three numbers, before this call
    named: int
    transfers: int
    message: int  # its number on its route
    code: CodeType | None
    offset: int
    stream: int


Entry = tuple[Book, str, int, Any, int, int, int, int, CodeType | None, int, int]
# Entries that were handed over together and their Work; or no entries, for a wait for that Work.
Line = tuple[tuple[Entry, ...], "ref[Any] | None", int]

lines: deque[Line] = deque(maxlen=_KEPT)
replays = 0  # of CUDA graphs
_books: dict[int, tuple[Book, Book, "ref[Any]"]] = {}  # by the group's id: for CPU and GPU tensors
_current_stream: Callable[[], int] = int
_torchs_files: set[str] = set()


def open_books(group: Any) -> tuple[Book, Book, "ref[Any]"]:
    if found := _books.get(number := id(group)):
        return found

    def close(_: object, books: dict[int, Any] = _books) -> None:
        for book in books.pop(number)[:2]:
            book.key, book.count = None, int

    made = {k.backend: Book(k, backend, group) for k, backend in communicators.keys(group).items()}
    other = next(iter(made.values()), None) or Book()
    _books[number] = made.get("gloo", other), made.get("nccl", other), ref(group, close)
    return _books[number]


def books() -> list[Book]:
    """Those of the live groups."""
    found = (book for group in communicators.groups() for book in open_books(group)[:2])
    return [book for book in dict.fromkeys(found) if book.key]


def begin(group: Any, name: str, tensor: Any, is_sized: bool, address: Any) -> Entry | None:
    """Call from the function that stands in for the group's method."""
    try:
        book, on_gpu, _ = _books.get(id(group)) or open_books(group)
        while type(tensor) is list:
            tensor = tensor[0]
        if book is not on_gpu and _is_for_gpu(tensor):
            book = on_gpu
        size = tensor.nbytes if is_sized and not tensor.is_sparse else UNKNOWN_SIZE
        message = book.messages.get((name, address[0]), 0) + 1 if type(address) is tuple else 0
        number, named, transfers = book.count() - book.surplus, book.named, book.transfers
        if not book.is_nccl:  # the main thread will wait right here, so its stack has the line
            return book, name, size, address, number, named, transfers, message, None, 0, 0
        if _current_stream is int:
            _follow_streams(tensor)
        if gpu_work.capturing.data:  # type: ignore[attr-defined]
            book.is_replayed = True
        frame = sys._getframe(2)
        while frame.f_code.co_filename in _torchs_files:
            frame = frame.f_back  # type: ignore[assignment]
        code, offset, stream = frame.f_code, frame.f_lasti, _current_stream()
        return book, name, size, address, number, named, transfers, message, code, offset, stream
    except Exception:  # odd arguments are for torch to refuse
        return None


def end(entry: Entry, work: Any) -> None:
    book = entry[0]
    if entry[7]:
        book.messages[entry[1], entry[3][0]] = entry[7]
        book.surplus += book.counts_messages
        book.transfers += not book.batch
    else:
        book.named = entry[4] + 1
    if book.batch is None:
        lines.append(((entry,), None if work is None else ref(work), entry[10]))
    else:
        book.batch.append(entry)


def waited(work: Any) -> None:
    lines.append(((), ref(work), _current_stream()))


def begin_batch(group: Any) -> None:
    book = open_books(group)[1]
    book.batch = [] if book.is_nccl else None


def take_batch(group: Any) -> tuple[Entry, ...]:
    book = open_books(group)[1]
    entries, book.batch = book.batch, None
    return tuple(entries or ())


def end_batch(entries: tuple[Entry, ...], work: Any) -> None:
    if entries:
        lines.append((entries, None if work is None else ref(work), _current_stream()))


def _is_for_gpu(first: Any) -> bool:
    """By a tensor, or a barrier's options."""
    return bool(first.device.type == "cuda")


def _follow_streams(first: Any) -> None:
    """This reads a variable of the thread's. It does not call CUDA."""
    global _current_stream
    for name in (communicators.C10D, "torch.distributed.c10d_logger"):
        _torchs_files.add(getattr(sys.modules.get(name), "__file__", ""))
    if getattr(first, "is_cuda", False):
        read = sys.modules["torch"]._C._cuda_getCurrentRawStream
        _current_stream = partial(read, first.get_device())
