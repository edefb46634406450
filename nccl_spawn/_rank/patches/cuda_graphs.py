"""Notes when a CUDA graph is captured or replayed, and which collectives and updates it holds.

A probe of the GPU would break a capture, and NCCL's destroy waits for a graph with a collective.
"""

from functools import wraps
from typing import Any
from weakref import WeakKeyDictionary

from ..groups import communicators, gpu_work
from ..saves import positions
from ..saves.positions import Tally
from ..waits import ledger
from ..waits.ledger import Book

MODULE = "torch.cuda.graphs"


def install(module: Any) -> None:
    kind = module.CUDAGraph
    begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay
    if hasattr(begin, "__wrapped__"):
        return
    before: dict[int, tuple[list[int], dict[Book, int], dict[Tally, int]]] = {}
    updated: WeakKeyDictionary[Any, list[Tally]] = WeakKeyDictionary()
    held: WeakKeyDictionary[Any, dict[Book, int]] = WeakKeyDictionary()

    @wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        books = {book: book.count() for book in ledger.books() if book.is_nccl}
        before[id(graph)] = _counts(), books, positions.counts()
        try:
            gpu_work.before_capture(graph)
            return begin(graph, *args, **kwargs)
        except BaseException:
            gpu_work.after_capture(graph, has_collective=False)
            raise

    @wraps(end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(graph, *args, **kwargs)
        finally:
            counts, books, tallies = before.pop(id(graph), (None, {}, {}))
            updated[graph] = [each for each, count in tallies.items() if each.count > count]
            held[graph] = {b: b.count() - count for b, count in books.items() if b.count() > count}
            for book, collectives in held[graph].items():  # torch counts them now, and not later
                book.surplus += collectives
                book.is_renumbered = True
            gpu_work.after_capture(graph, counts != _counts())

    @wraps(replay)
    def count_and_replay(graph: Any) -> Any:
        ledger.replays += 1
        for book, collectives in held.get(graph, {}).items():
            book.surplus -= collectives
        for tally in updated.get(graph, ()):
            tally.add()
        return replay(graph)

    kind.capture_begin, kind.capture_end, kind.replay = capture_begin, capture_end, count_and_replay


def _counts() -> list[int]:
    return list(map(communicators.count, communicators.live_nccl()))
