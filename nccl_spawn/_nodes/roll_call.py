"""Finds out, through a torch store, which launchers are there and whether they agree.

A store keeps the keys of a launcher that has died. So none counts until it has shown that it lives.
"""

import json
import time
from collections.abc import Callable
from itertools import count
from typing import Any

from .._report import wording
from .._system.errors import LaunchError
from .terms import Arrival, disagreement, duplicate

_ANSWER_WAIT = 5.0
_BEAT = 0.5
_STATIC = "nccl_spawn/static"  # a key that a static rendezvous leaves in its store


class Disagreement(LaunchError):
    """The launchers' flags do not make one job."""


def _parse(data: bytes) -> Arrival:
    return Arrival(*json.loads(data))


def _soon(condition: Callable[[], object]) -> bool:
    deadline = time.monotonic() + _ANSWER_WAIT
    while not (met := condition()) and time.monotonic() < deadline:
        time.sleep(0.01)
    return bool(met)


def mark_static(store: Any) -> None:
    store.set(_STATIC, "1")


def take_static(store: Any, own: Arrival, nodes: int) -> list[Arrival]:
    """Return every node's arrival. Node 0 calls the roll, and a latecomer harms nobody."""
    if own.node == 0 and store.add("callers", 1) == 1:
        return _call_roll(store, own, nodes)
    ticket, calls = _take_ticket(store, own), count()
    while True:
        kind, facts = json.loads(store.get(f"call/{(call := next(calls))}"))
        if kind == "who" and ticket in facts:
            store.set(f"here/{call}/{ticket}", "1")
        elif kind == "absent" and ticket in facts:  # we were paused, not dead
            ticket = _take_ticket(store, own)
        elif kind == "error":
            raise Disagreement(facts)
        elif kind == "roster":
            roster = [Arrival(*arrival) for _, arrival in facts]
            if ticket not in dict(facts):
                raise Disagreement(disagreement(roster[0], own) or duplicate(roster[own.node], own))
            return roster


def missing(store: Any) -> str:
    who = wording.printable(store.get("missing").decode()) if store.check(["missing"]) else "node 0"
    return f"{who} {'has' if who.startswith('node ') else 'have'} not come"


def _take_ticket(store: Any, own: Arrival) -> int:
    ticket = int(store.add("tickets", 1))
    store.set(f"arrival/{ticket}", json.dumps(own))
    return ticket


def _call_roll(store: Any, own: Arrival, nodes: int) -> list[Arrival]:
    present, tickets, calls = {0: own}, count(1), count()

    def announce(kind: str, facts: object) -> int:
        store.set(f"call/{(call := next(calls))}", json.dumps([kind, facts]))
        return call

    def drop_the_absent() -> None:
        call = announce("who", list(present))
        keys = {ticket: f"here/{call}/{ticket}" for ticket in present if ticket}
        if not _soon(lambda: store.check(list(keys.values()))):
            absent = [ticket for ticket, key in keys.items() if not store.check([key])]
            announce("absent", absent)
            for ticket in absent:
                del present[ticket]

    while len(present) < nodes:
        absent = set(range(nodes)) - {each.node for each in present.values()}
        store.set("missing", who := wording.numbered("node", absent))
        try:
            arrival = _parse(store.get(f"arrival/{(ticket := next(tickets))}"))
        except RuntimeError:  # torch's errors for a timeout are of this class
            raise LaunchError(f"{who} did not come within its timeout") from None
        present[ticket] = arrival
        if len(present) == nodes or _problem(present, ticket):
            drop_the_absent()
        if problem := _problem(present, ticket):
            announce("error", problem)
            raise Disagreement(problem)
    roster = sorted(present.items(), key=lambda pair: pair[1].node)
    announce("roster", roster)
    return [arrival for _, arrival in roster]


def _problem(present: dict[int, Arrival], newest: int) -> str | None:
    if (arrival := present.get(newest)) is None:
        return None
    twins = (each for t, each in present.items() if t != newest and each.node == arrival.node)
    return disagreement(present[0], arrival) or next((duplicate(t, arrival) for t in twins), None)


def take_elastic(store: Any, own: Arrival, nodes: int) -> list[Arrival]:
    """The same, where torch's rendezvous has numbered the nodes."""
    store.set(f"arrival/{own.node}", json.dumps(own))
    return [_parse(store.get(f"arrival/{node}")) for node in range(nodes)]


def _pulse_keys(arrival: Arrival) -> tuple[str, str]:
    """Counters that launchers with these terms raise: before they have first met, and after."""
    terms = json.dumps(arrival.terms)
    return f"waiting/{terms}", f"met/{terms}"


def check_terms(store: Any, own: Arrival) -> None:
    """Before torch's rendezvous, in which nodes that disagree would wait without a word."""
    mine, expected = json.dumps(own), ""
    while problem := disagreement(_parse(held := store.compare_set("first", expected, mine)), own):
        waiting, met = _pulses(store, _parse(held))
        if waiting and not met:  # a job that runs is not disturbed
            store.set("refusal", problem)
            store.add("refusals", 1)
        if waiting or met:
            raise Disagreement(problem)
        expected = held.decode()  # they are all gone, so our terms take the place of theirs


def _pulses(store: Any, of: Arrival) -> list[bool]:
    before = {key: store.add(key, 0) for key in _pulse_keys(of)}

    def changes() -> list[bool]:
        return [store.add(key, 0) != value for key, value in before.items()]

    if _soon(lambda: any(changes())):
        time.sleep(2 * _BEAT)  # for those of the other kind
    return changes()


def keep_terms(store: Any, whole_store: Any, own: Arrival, has_met: Callable[[], bool]) -> None:
    """Show that we live, for good. Raise if a node is turned away before the job has first met."""
    refusals = store.add("refusals", 0)
    while True:
        if not has_met() and whole_store.check([_STATIC]):
            raise Disagreement("--rdzv-backend is c10d here but static on another node")
        if not has_met() and store.add("refusals", 0) != refusals:
            raise Disagreement(store.get("refusal").decode())
        store.add(_pulse_keys(own)[has_met()], 1)
        time.sleep(_BEAT)
