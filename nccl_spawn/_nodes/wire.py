"""News of a node as one line of JSON. Not pickle, which would run another machine's code."""

import json
from typing import Any

from .._policy.events import NodeLost, NodeSaid
from .._policy.outcome import Blame, Cause, Outcome, RankEnd
from .._policy.state import NodeView, Peer
from .._protocol.groups import Counts, GroupKey, Groups
from .._protocol.messages import Frame, Progress, Why
from .._report import wording
from .._system.sweep import Leftover

News = NodeSaid | NodeLost


def encode(news: News) -> bytes:
    if isinstance(news, NodeLost):
        return json.dumps(["lost", *news]).encode() + b"\n"
    view = news.view
    peers = [
        [alive, _listed(each.counts), each.left, _listed(each.interrupted), *each[3:]]
        for alive, each in view.peers
    ]
    end = view.end and [view.end.causes, list(map(_clipped, view.end.ranks)), view.end.survivors]
    fields = ["said", news.node, view.stop, view.closing, peers, view.steps, end]
    fields += view.round, view.why, view.marked
    return json.dumps(fields, default=list).encode() + b"\n"


def decode(line: bytes | bytearray) -> News:
    kind, *fields = json.loads(line)
    if kind == "lost":
        return NodeLost(*fields)
    node, stop, closing, peers, steps, end, number, why, marked = fields
    view = NodeView(stop, closing, tuple(_peer(*each) for each in peers), steps)
    view = view._replace(round=number, why=why and Why(*why), marked=marked)
    return NodeSaid(node, view._replace(end=end and _outcome(*end)))


def _listed(counts: Counts | None) -> list[Any] | None:
    return None if counts is None else list(counts.items())


def _counts(listed: list[Any]) -> Counts:
    return {GroupKey(*key): count for key, count in listed}


def _groups(listed: Any) -> Groups:
    return frozenset(GroupKey(*key) for key in listed)


def _clipped(rank: RankEnd) -> RankEnd:
    return rank._replace(
        summary=wording.clipped(rank.summary),
        traceback=wording.clipped(rank.traceback),
        stack=rank.stack[-100:],
    )


def _peer(alive: bool, counts: Any, left: bool, interrupted: Any, *rest: Any) -> Peer:
    reached = None if interrupted is None else _counts(interrupted)
    progress = Progress(_counts(counts), left, reached, *rest)
    inside, used = _groups(progress.inside), _groups(progress.used)
    return Peer(alive, progress._replace(inside=inside, used=used))


def _outcome(causes: Any, ranks: Any, survivors: Any) -> Outcome:
    ends = (
        rank._replace(
            blame=Blame(rank.blame),
            notes=tuple(rank.notes),
            stack=tuple(Frame(*frame) for frame in rank.stack),
        )
        for rank in (RankEnd(*each) for each in ranks)
    )
    return Outcome(
        tuple(Cause(*each) for each in causes),
        tuple(ends),
        survivors=tuple(Leftover(*each) for each in survivors),
    )
