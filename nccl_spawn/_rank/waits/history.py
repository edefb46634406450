"""Where a rank's collectives were called from, in a form that is small enough to send."""

from collections import defaultdict

from ..._protocol.groups import UNCOUNTED, GroupKey
from ..._protocol.sightings import History, Origin
from . import ledger
from .ledger import Book, Call
from .sites import Site

_RECENT = 2048
_ORIGINS = 200
_GROUPS = 16


def read() -> dict[GroupKey, History]:
    made: dict[Book, dict[int, Site]] = defaultdict(dict)
    for entries, _, _ in list(ledger.lines):
        for call in map(Call._make, entries):
            if not call.message and call.site:
                made[call.book][call.collectives + 1] = call.site
    books = [book for book in ledger.books() if book.named and ledger.collectives(book) > UNCOUNTED]
    busiest = sorted(books, key=lambda book: -book.named)[:_GROUPS]
    return {book.key: _of(book, made[book]) for book in busiest if book.key}


def _of(book: Book, recent: dict[int, Site]) -> History:
    alike: dict[tuple[str, tuple[str, ...]], list[Site]] = defaultdict(list)
    for site in list(book.sites.all):
        if site.calls:
            alike[site.name, ("FSDP",) if site.is_fsdps else site.places].append(site)
    kept = list(alike.items())[:_ORIGINS]
    origins = tuple(
        Origin(*key, min(each.first for each in sites), sum(each.calls for each in sites))
        for key, sites in kept
    )
    letters: dict[Site | None, str]
    letters = {site: History.letter(i) for i, (_, sites) in enumerate(kept) for site in sites}
    numbers = range(max(min(recent, default=book.named), book.named - _RECENT + 1), book.named + 1)
    text = "".join(letters.get(recent.get(n), " ") for n in numbers)
    return History(origins, text, book.named)
