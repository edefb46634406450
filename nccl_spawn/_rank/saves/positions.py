"""How far a rank has got: its optimizers' updates, and its groups' collectives."""

import threading
from contextlib import suppress
from typing import Any
from weakref import ref

from ..._protocol.groups import Counts
from ..._protocol.messages import Position
from ..waits import ledger

_OF_THE_STEP = ("_MainThread", "_DummyThread")
_counts: dict[int, tuple["ref[Any]", int]] = {}  # by the optimizer's id


def count_update(optimizer: Any) -> None:
    key, counts = id(optimizer), _counts
    watch, before = counts.get(key) or (ref(optimizer, lambda _: counts.pop(key, None)), 0)
    counts[key] = watch, before + 1


def read(is_final: bool) -> Position:
    updates = frozenset(number for _, number in list(_counts.values())) or frozenset([0])
    counts: Counts = {}
    with suppress(Exception):  # whatever the script has done to torch, the stop goes on
        counts = _collectives()
    return Position(updates, counts, is_final)


def _collectives() -> Counts:
    """But for groups on which a thread goes on, as async_save's. Autograd's is no such thread."""
    known = dict(vars(threading)["_active"]).items()
    others = {ident for ident, each in known if type(each).__name__ not in _OF_THE_STEP}
    books = (book for book in ledger.books() if others.isdisjoint(book.threads))
    return {book.key: ledger.collectives(book) for book in books if book.key}
