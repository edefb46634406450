"""Joins this node's job to those of the other nodes: one stop, one last step, one verdict."""

import signal
import time
from collections.abc import Callable
from typing import Any

from .._policy import step as policy
from .._policy.outcome import Blame, Cause, Outcome, RankEnd
from .._policy.state import Halt, Peer, Remote, State
from .._protocol.messages import Frame, Progress
from .._report import wording
from .._supervisor.job import Job
from .links import Mesh

_AFTER_GRACE = 20.0  # for another node's sweep and GPU check


class Nodes:
    def __init__(self, mesh: Mesh) -> None:
        self._mesh = mesh
        self._job: Job | None = None
        self._others = [(n, facts) for n, facts in enumerate(mesh.facts) if n != mesh.node]
        self.closed = False

    def attach(self, job: Job) -> None:
        self._job = job
        self._mesh.on_change = self._tell_job
        self._tell_job()

    def close(self) -> None:
        self.closed = True
        self._mesh.close()

    def resize(self) -> None:
        if (job := self._job) and not job.state.stop and not job.outcome:
            job.add_cause(Cause("resize", time.time(), text="starting again to admit a new node"))
            job.post(Halt("resize", signal.SIGTERM))

    def _losses(self) -> list[Cause]:
        return [
            Cause("lost", facts["lost"][0], text=f"node {node} {facts['lost'][1]}")
            for node, facts in self._others
            if "lost" in facts and ("end" not in facts or node == 0)
            # Once the hub is gone, we can learn no more of the others.
            if not all("end" in each for _, each in self._others)
        ]

    def _awaited(self, key: str) -> bool:
        """Whether a node that we can still hear from has yet to publish `key`."""
        if self._mesh.node != 0 and "lost" in self._mesh.facts[0]:
            return False
        return any(key not in facts and "lost" not in facts for _, facts in self._others)

    def _tell_job(self) -> None:
        job = self._job
        if job is None or job.outcome:
            return
        if stop := next((facts["stop"] for _, facts in self._others if "stop" in facts), None):
            job.post(Halt("remote", stop))
        if lost := self._losses():
            job.post(Halt("lost", signal.SIGTERM))
        peers = [
            Peer(alive, Progress(*progress))
            for _, facts in self._others
            for alive, progress in facts.get("peers", ())
        ]
        peers += [Peer(False, Progress({}))] * bool(lost)
        job.post(Remote(tuple(peers), not self._awaited("end") or self._all("closing")))

    def _all(self, key: str) -> bool:
        return all(facts.get(key) for _, facts in self._others)

    def share(self, state: State) -> None:
        closing = policy.is_closing(state)
        if state.stop or closing:
            self._mesh.publish("peers", policy.peers(state))
        self._mesh.publish("closing", closing)
        if state.stop:
            self._mesh.publish("stop", state.stop.signum)

    def agree(self, highest_count: int) -> int | None:
        self._mesh.publish("count", highest_count)
        if self._awaited("count"):
            return None
        return max(int(facts.get("count", 0)) for facts in self._mesh.facts)

    def conclude(self, own: Outcome, interruption: Callable[[], Cause | None]) -> Outcome:
        """Wait for the other nodes, which may need our store, and add their outcomes to ours."""
        assert self._job is not None
        deadline = float("inf")
        self._publish_end(own)
        while (
            self._awaited("end") and time.monotonic() < deadline and not self._job.state.impatient
        ):
            if not own.causes and (cause := interruption()):
                own = own._replace(causes=(cause,))
                self._publish_end(own)
            if own.causes:
                grace = self._job.state.settings.shutdown_timeout
                deadline = min(deadline, time.monotonic() + grace + _AFTER_GRACE)
            self._mesh.changed.wait(0.2)
            self._mesh.changed.clear()
        ends = [_decode(node, facts["end"]) for node, facts in self._others if "end" in facts]
        return own.with_others([*ends, Outcome(tuple(self._losses()))])

    def _publish_end(self, own: Outcome) -> None:
        ranks = [
            rank._replace(traceback=wording.clipped(rank.traceback), stack=rank.stack[-100:])
            for rank in own.ranks
        ]
        self._mesh.publish("end", [own.causes, ranks])
        if own.cause.kind != "success":
            self._mesh.publish("stop", own.cause.signum or signal.SIGTERM)


def _decode(node: int, end: Any) -> Outcome:
    causes = [Cause(*each) for each in end[0]]
    ranks = [RankEnd(*each) for each in end[1]]
    return Outcome(
        tuple(cause._replace(text=f"{cause.text} on node {node}") for cause in causes),
        tuple(
            rank._replace(blame=Blame(rank.blame), stack=tuple(Frame(*f) for f in rank.stack))
            for rank in ranks
        ),
    )
