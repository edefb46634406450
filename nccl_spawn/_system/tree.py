"""Finds every process of a job.

A job's processes carry a random number as the soft value of a resource limit that Linux does not
enforce. Unlike an environment variable, it survives `env -i` and setproctitle. Unlike ancestry
or a process group, it survives a double fork and setsid. Those two only back it up.

A job inside a job has its own number, which the outer sweep learns from the inner guardian. PAM's
limits, as under `su`, reset it.

gVisor (runsc 20221219) refuses RLIMIT_LOCKS, so there it is in RLIMIT_RSS. It also shows no limits
of another user's process, no start times and no handlers, and has no subreapers, which --preload
needs.
"""

import os
import posix  # `os.listdir` may be a test's mock
import resource
from collections.abc import Iterable
from typing import NamedTuple

from .errors import LaunchError
from .process import Process, Stat, read, stat

RLIMIT_LOCKS = 10
# An argument of each guardian. It avoids our name, so `pkill -f nccl_spawn` spares the shell.
GUARDS = "guardian-of-job="
_REMEMBERED = 100_000
_MOST_LISTS = 20  # in one scan. Other jobs' short-lived processes also call for another


class Marker(NamedTuple):
    limit: int
    value: int
    span: int = 1  # values from `value` upwards that belong to the same job

    @staticmethod
    def new(span: int = 1) -> "Marker":
        for limit in (RLIMIT_LOCKS, resource.RLIMIT_RSS):  # gVisor refuses the first
            try:
                current = resource.getrlimit(limit)
                resource.setrlimit(limit, current)
            except (OSError, ValueError):
                continue
            if current[1] == resource.RLIM_INFINITY:
                return Marker(limit, 1 << 61 | int.from_bytes(os.urandom(8), "big") >> 3, span)
        raise LaunchError(
            "cannot mark the job's processes: the hard limit of `ulimit -x` or of `ulimit -m` "
            "must be unlimited"
        )

    @staticmethod
    def guarded_by(argv: Iterable[str]) -> "Marker | None":
        for word in argv:
            parts = word.removeprefix(GUARDS).split(":")
            if word.startswith(GUARDS) and len(parts) == 3 and all(map(str.isdecimal, parts)):
                return Marker(*map(int, parts))
        return None

    @property
    def is_random(self) -> bool:
        """Whether new() could have made it. Another might cover any process."""
        is_unused = self.limit in (RLIMIT_LOCKS, resource.RLIMIT_RSS)
        return is_unused and self.value >> 61 == 1 and self.span == 1

    def argument(self) -> str:
        return GUARDS + ":".join(map(str, self))

    def apply(self) -> None:
        resource.setrlimit(self.limit, (self.value, resource.RLIM_INFINITY))

    def covers(self, soft_limit: int) -> bool:
        return 0 <= soft_limit - self.value < self.span


def _listed_limit(pid: int, limit: int) -> int:
    """A soft limit as /proc lists it, in the kernel's order, or -1."""
    line = read(pid, "limits").split(b"\n")[1 + limit : 2 + limit]
    soft = b"".join(line)[26:46].strip()
    return int(soft) if soft.isdigit() else -1


def _pids() -> list[int]:
    me = os.getpid()
    names = reversed(posix.listdir("/proc"))
    return [pid for name in names if name.isdigit() and (pid := int(name)) != me]


def _session(pid: int) -> int | None:
    try:
        return os.getsid(pid)
    except OSError:
        return None


class Tree:
    """The live processes of one job, and of the jobs started inside it."""

    def __init__(self, marker: Marker, home_session: int) -> None:
        self._markers = frozenset([marker])  # frozen, as the GPU check scans from its own thread
        self._home = home_session  # the owner's session, which others share
        self._known: frozenset[Process] = frozenset()
        self._listed: dict[tuple[int, int, int], int] = {}

    def adopt_session(self, leader: int) -> None:
        """Remember what a rank that has just ended left in its session, marked or not.

        Only now is that id sure to be ours: once the session is empty it can be reused.
        """
        try:
            os.killpg(leader, 0)
        except ProcessLookupError:
            return
        except PermissionError:
            pass
        self._known |= {Process.of(pid) for pid in _pids() if _session(pid) == leader}

    def members(self) -> dict[Process, Stat]:
        """Scan once. Newer processes come first, since they are the likeliest to fork."""
        while True:
            found = self._scan()
            inner = {Marker.guarded_by(process.argv()) for process in found}
            fresh = {marker for marker in inner if marker} - self._markers
            if not fresh:
                return found
            self._markers |= fresh

    def marked(self, pids: Iterable[int]) -> dict[Process, Stat]:
        """Those of these that are alive and carry the job's number."""
        live = ((pid, now) for pid in pids if (now := stat(pid)) and now.alive)
        return {Process(pid, now.born): now for pid, now in live if self._marked(pid)}

    def is_own_session(self, session: int) -> bool:
        """Whether a member's session was made by the job. No process can join one from outside."""
        return session not in (self._home, 0)

    def _marked(self, pid: int) -> bool:
        return any(each.covers(self._soft_limit(pid, each.limit)) for each in self._markers)

    def _soft_limit(self, pid: int, limit: int) -> int:
        try:
            return resource.prlimit(pid, limit)[0]
        except PermissionError:  # it has another user or group, as the setgid ssh-agent has
            pass
        except OSError:
            return -1
        # /proc lists it to anyone, but ten times slower, so ask once for each process. A reused
        # pid has a new inode.
        try:
            key = pid, os.stat(f"/proc/{pid}").st_ino, limit
        except OSError:
            return -1
        if key not in self._listed:
            if len(self._listed) > _REMEMBERED:
                self._listed = {}
            self._listed[key] = _listed_limit(pid, limit)
        return self._listed.get(key, -1)

    def _scan(self) -> dict[Process, Stat]:
        pids = _pids()
        found = {known.pid: now for known in self._known if (now := known.stat())}
        found |= self._with_marker(pids)
        # One that forks and exits may be gone by its turn, and its child is not on that list.
        for _ in range(_MOST_LISTS):
            fresh = list(set(_pids()).difference(pids))
            pids += fresh
            found |= self._with_marker(fresh)
            if all((now := found.get(pid) or stat(pid)) and now.alive for pid in fresh):
                break
        if any(now.alive for now in found.values()):
            self._add_relatives(found, pids)
        alive = {Process(pid, now.born): now for pid, now in found.items() if now.alive}
        return dict(sorted(alive.items(), key=lambda item: -item[0].born))

    def _with_marker(self, pids: list[int]) -> dict[int, Stat]:
        stats = ((pid, stat(pid)) for pid in filter(self._marked, pids))
        return {pid: now for pid, now in stats if now and self._marked(pid)}  # if it was not reused

    def _add_relatives(self, found: dict[int, Stat], pids: list[int]) -> None:
        sessions = set(filter(self.is_own_session, (now.session for now in found.values())))
        others = [(pid, now) for pid in pids if pid not in found and (now := stat(pid))]
        for pid, now in sorted(others, key=lambda item: (item[1].born, item[0])):
            parent = found.get(now.parent)
            if now.session in sessions or (parent and parent.born <= now.born):
                found[pid] = now
