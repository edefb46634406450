"""How far a rank has got: its optimizers' updates, and its groups' collectives."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from itertools import islice
from typing import Any
from weakref import ref

from ..._protocol.groups import UNCOUNTED, Counts
from ..._protocol.messages import Position, Updates
from ..groups import communicators
from ..waits import ledger

_tallies: dict[int, "Tally"] = {}  # by the optimizer's id


class Tally:
    """Of one optimizer. A compiled step runs no hook, but it raises its weights' versions."""

    def __init__(self, optimizer: Any) -> None:
        key, tallies = id(optimizer), _tallies
        self._optimizer = ref(optimizer, lambda _: tallies.pop(key, None))
        self.count = 0
        self._before = self.last = Updates().last
        self._versions = {id(each): each._version for each in self._weights()}

    def add(self) -> None:
        self.count += 1
        at, (last_at, number) = _moment(), self.last
        number = self.count if at == UNCOUNTED else 1 + number * (at == last_at)
        self._before, self.last = self.last, (at, number)
        self._versions = {id(each): each._version for each in islice(self._weights(), 1)}

    def read(self) -> Updates:
        known = self._versions
        changes = (each._version - known.get(id(each), each._version) for each in self._weights())
        return Updates(self._before, self.last, max(changes, default=0))

    def _weights(self) -> Iterator[Any]:
        groups = getattr(self._optimizer(), "param_groups", ())
        return (each for group in groups for each in group["params"] if each.requires_grad)


def tally(optimizer: Any) -> Tally:
    return _tallies.get(id(optimizer)) or _tallies.setdefault(id(optimizer), Tally(optimizer))


def counts() -> dict[Tally, int]:
    return {each: each.count for each in list(_tallies.values())}


def read(is_final: bool) -> Position:
    updates: frozenset[Updates] = frozenset()
    made: Counts = {}
    with suppress(Exception):  # whatever the script has done to torch, the stop goes on
        updates = frozenset(each.read() for each in counts())
    with suppress(Exception):
        made = _collectives()
    return Position(updates, made, is_final)


def has_updated_since(position: Position) -> bool:
    known = {Updates().last, *(each.last for each in position.updates)}
    return any(each.last not in known for each in counts())


def _moment() -> int:
    """The default group's collectives, if all of them were made in turn with the updates."""
    group = communicators.default_group() if communicators.C10D in sys.modules else None
    made = 0
    for book in set(ledger.open_books(group)[:2]) if group else ():
        count = ledger.collectives(book)
        if count == UNCOUNTED or any(book.threads.values()):
            return UNCOUNTED
        made += count
    return made


def _collectives() -> Counts:
    """But for groups on which a thread goes on."""
    books = (b for b in ledger.books() if not any(map(ledger.is_beside_the_step, list(b.threads))))
    return {book.key: ledger.collectives(book) for book in books if book.key}
