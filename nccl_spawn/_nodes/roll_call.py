"""Finds out, through a torch store, which launchers are there and whether they agree."""

import json
import time
from collections.abc import Callable
from typing import Any

from .._report import wording
from .._system.errors import LaunchError
from .terms import Arrival, disagreement, duplicate

_MET = "met"


class Disagreement(LaunchError):
    """The launchers' flags do not make one job."""


def _parse(data: bytes) -> Arrival:
    return Arrival(*json.loads(data))


def take_static(store: Any, own: Arrival, nodes: int) -> list[Arrival]:
    """Return every node's arrival. Node 0 judges, and one that comes too late harms nobody."""
    ticket = store.add("tickets", 1)
    store.set(f"arrival/{ticket}", json.dumps(own))
    if own.node == 0:
        store.compare_set("verdict", "", json.dumps(_judge(store, own, nodes)))
    verdict = json.loads(store.get("verdict"))
    if isinstance(verdict, str):
        raise Disagreement(verdict)
    roster = [Arrival(*each) for each in verdict]
    if ticket > len(roster):
        raise Disagreement(disagreement(roster[0], own) or duplicate(roster[own.node], own))
    return roster


def _judge(store: Any, own: Arrival, nodes: int) -> list[Arrival] | str:
    """The first `nodes` arrivals in order of node, or what is wrong with them."""
    seen: dict[int, Arrival] = {}
    for ticket in range(1, nodes + 1):
        try:
            arrival = _parse(store.get(f"arrival/{ticket}"))
        except RuntimeError:  # torch's errors for a timeout are of this class
            absent = wording.numbered("node", set(range(nodes)) - set(seen))
            raise LaunchError(f"{absent} did not come within its timeout") from None
        if problem := disagreement(own, arrival):
            return problem
        if arrival.node in seen:
            return duplicate(seen[arrival.node], arrival)
        seen[arrival.node] = arrival
    return [seen[node] for node in range(nodes)]


def take_elastic(store: Any, own: Arrival, nodes: int) -> list[Arrival]:
    """The same, where torch's rendezvous has numbered the nodes."""
    store.set(f"arrival/{own.node}", json.dumps(own))
    return [_parse(store.get(f"arrival/{node}")) for node in range(nodes)]


def check_terms(store: Any, own: Arrival) -> None:
    """Before torch's rendezvous, in which nodes that disagree would wait without a word."""
    first = _parse(store.compare_set("first", "", json.dumps(own)))
    if problem := disagreement(first, own):
        store.compare_set("state", "", problem)  # once they have met, this changes nothing
        raise Disagreement(problem)


def await_refusal(store: Any, has_met: Callable[[], bool]) -> None:
    """Raise if a node is turned away before the job's first round is complete."""
    while not has_met() and not store.check(["state"]):
        time.sleep(0.1)
    if (state := store.compare_set("state", "", _MET).decode()) != _MET:
        raise Disagreement(state)
