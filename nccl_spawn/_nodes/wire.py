"""News of a node as one line of JSON. Not pickle, which would run another machine's code."""

import json
from collections.abc import Mapping
from typing import Any

from .._policy import events, outcome, state
from .._policy.events import NodeLost, NodeSaid
from .._policy.waits import out_of_step, verdicts
from .._protocol import groups, messages, sightings
from .._report import wording

News = NodeSaid | NodeLost

_MODULES = (events, outcome, state, verdicts, out_of_step, groups, messages, sightings)
_RECORDS: dict[str, Any] = {
    each.__name__: each
    for module in _MODULES
    for each in vars(module).values()
    if isinstance(each, type) and issubclass(each, tuple)
}
_KINDS: dict[str, Any] = {"tuple": tuple, "set": frozenset, "dict": dict}
_MOST_FRAMES = 100


def encode(news: News) -> bytes:
    return json.dumps(_tagged(news)).encode() + b"\n"


def decode(line: bytes | bytearray) -> News:
    news: News = json.loads(line, object_hook=_untagged)
    return news


def _tagged(value: object) -> object:
    if isinstance(value, Mapping):
        return {"dict": [list(map(_tagged, pair)) for pair in value.items()]}
    if isinstance(value, frozenset):
        return {"set": list(map(_tagged, value))}
    if isinstance(value, tuple):
        is_stack = value and isinstance(value[0], messages.Frame)
        parts = value[-_MOST_FRAMES:] if is_stack else value
        return {type(value).__name__: list(map(_tagged, parts))}
    return wording.clipped(value) if isinstance(value, str) else value


def _untagged(tagged: dict[str, list[object]]) -> object:
    [(kind, parts)] = tagged.items()
    return _KINDS[kind](parts) if kind in _KINDS else _RECORDS[kind](*parts)
