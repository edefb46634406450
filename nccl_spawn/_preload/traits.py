"""What a new process inherits from the one that starts it, and a forked rank would miss."""

import os
import re
import resource
from typing import NamedTuple

from .._system.process import Process, read

# Not the limits that can hold a job's marker.
_LIMITS = [getattr(resource, name) for name in dir(resource) if re.match("RLIMIT_(?!RSS)", name)]


class Traits(NamedTuple):
    """Those that a rank can take on after its fork. None: as it is."""

    umask: int | None
    cpus: frozenset[int] | None

    @staticmethod
    def present() -> "Traits":
        # os.umask can read it only by changing it, under the caller's other threads.
        listed = re.search(rb"^Umask:\s*(\d+)", read(os.getpid(), "status"), re.M)
        return Traits(int(listed[1], 8) if listed else None, frozenset(os.sched_getaffinity(0)))

    def since(self, earlier: "Traits") -> "Traits":
        """Only the changes, so that what an import has set for itself stays."""
        return Traits._make(None if a == b else a for a, b in zip(self, earlier, strict=True))

    def take_on(self) -> None:
        if self.umask is not None:
            os.umask(self.umask)
        if self.cpus is not None:
            os.sched_setaffinity(0, self.cpus)


def others() -> object:
    """Those that it may not be allowed to. If they have changed, a new server must be started."""
    return (
        (os.getresuid(), os.getresgid(), os.getgroups()),
        (os.getpriority(os.PRIO_PROCESS, 0), os.sched_getscheduler(0)),
        list(map(resource.getrlimit, _LIMITS)),
        Process.of(os.getpid()).ignored(),
    )
