"""Finds the jobs that this user may see: by their sockets, and by their guardians.

Nothing is kept on disk. The guardians stand for a job whose launcher is dead or has no socket.

A job in another PID namespace is not seen. One in another network namespace does not answer.
"""

import os
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from typing import NamedTuple

import psutil

from .._protocol import visits
from .._protocol.visits import JobId
from .._system.guardian import Guard
from .._system.process import Process, read
from .._system.tree import Tree
from .asking import Summary, Visit

_ANSWER_WAIT = 1.0


class Found(NamedTuple):
    id: JobId
    uid: int
    address: bytes | None
    guards: tuple[Guard, ...]
    summary: Summary | None = None

    def visit(self, word: bytes) -> Visit | None:
        if self.address:
            with suppress(OSError):
                return Visit(self.address, self.id.launcher.pid, self.uid, word)
        return None

    def ask(self, word: bytes, seconds: float) -> dict[str, object] | None:
        if visit := self.visit(word):
            with visit:
                return visit.answer(time.monotonic() + seconds)
        return None

    def again(self) -> "Found | None":
        """As it is now. After a restart it has another guardian."""
        fresh = jobs(self.id.launcher.pid)
        return next((each for each in fresh if (each.id, each.uid) == (self.id, self.uid)), None)

    def trees(self) -> list[Tree]:
        return [Tree(*each) for each in {(guard.marker, guard.session) for guard in self.guards}]


def is_paused(process: Process) -> bool:
    return (now := process.stat()) is not None and now.state in "Tt"


def jobs(pid: int | None = None) -> list[Found]:
    """The oldest first. All are asked at once, so those that are silent share one wait."""
    guards: dict[tuple[JobId, int], list[Guard]] = defaultdict(list)
    for guard, user in _guards():
        guards[JobId(guard.launcher, guard.label.job), user].append(guard)
    found = {key: Found(*key, None, tuple(own)) for key, own in guards.items()}
    with ExitStack() as opened:
        asked = {}
        for address, job_id in _addresses().items():
            if pid not in (None, job_id.launcher.pid) or (uid := _owner(job_id.launcher)) is None:
                continue
            job = Found(job_id, uid, address, tuple(guards.get((job_id, uid), ())))
            if visit := job.visit(visits.STATE):  # which proves that it is what it claims to be
                found[job_id, uid], asked[job_id, uid] = job, opened.enter_context(visit)
        deadline = time.monotonic() + _ANSWER_WAIT
        for key, visit in asked.items():
            answer = visit.answer(0 if is_paused(key[0].launcher) else deadline)
            found[key] = found[key]._replace(summary=Summary.of(answer))
            if visit.is_over and answer is None and not found[key].guards:  # it has just ended
                del found[key]
    wanted = (job for job in found.values() if pid in (None, job.id.launcher.pid))
    return sorted(wanted, key=lambda job: (job.id.launcher.born, job.id))


def _addresses() -> dict[bytes, JobId]:
    with suppress(OSError), open("/proc/net/unix", "rb") as table:
        return visits.addresses(table.read())
    return {}


def _owner(process: Process) -> int | None:
    """None if it is gone, or not ours to see."""
    with suppress(psutil.Error):
        uid = psutil.Process(process.pid).uids().effective
        if process.stat() and os.geteuid() in (0, uid):
            return uid
    return None


def _guards() -> Iterator[tuple[Guard, int]]:
    for pid in psutil.pids():
        guard = Guard.of(pid)
        if guard and guard.label.job and _shares_our_pids(pid):
            uid = _owner(guard.shell)
            # Anyone can start a shell with those words, but only about a process of their own.
            if uid is not None and (not guard.launcher.stat() or _owner(guard.launcher) == uid):
                yield guard, uid


def _shares_our_pids(pid: int) -> bool:
    """In a container, the launcher's pid that a guardian names is not the one that we would see."""
    lines = read(pid, "status").splitlines()
    return bool(lines) and all(len(each.split()) == 2 for each in lines if each[:6] == b"NSpid:")
