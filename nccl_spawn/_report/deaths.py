"""Explains a rank's death by a signal, keeping what is known apart from what is likely."""

import os
import re
import signal
from contextlib import suppress

from . import wording


def oom_kills() -> tuple[str, int] | None:
    """The kernel's count of out-of-memory kills, and where it was counted."""
    places = [("on this machine", "/proc/vmstat")]
    with suppress(OSError), open("/proc/self/cgroup") as file:
        for line in file:
            _, controllers, path = line.rstrip().split(":", 2)
            if controllers in ("", "memory"):
                name = "memory.oom_control" if controllers else "memory.events"
                places.insert(0, ("in this cgroup", f"/sys/fs/cgroup/{controllers}{path}/{name}"))
    for scope, path in places:
        with suppress(OSError), open(path) as file:
            if found := re.search(r"^oom_kill (\d+)", file.read(), re.MULTILINE):
                return scope, int(found[1])
    return None


def explain(signum: int, peak_memory: int | None, oom_before: tuple[str, int] | None) -> list[str]:
    if signum == signal.SIGBUS:
        return _bus_error()
    if signum != signal.SIGKILL:
        return []
    notes = ["Known: nccl_spawn did not send this SIGKILL."]
    if peak_memory:
        notes.append(f"Known: the rank's peak memory was {wording.size(peak_memory)}.")
    after = oom_kills()
    if not (after and oom_before):
        return [*notes, "Likely: the out-of-memory killer. Look for the pid in `dmesg -T`."]
    kills = after[1] - oom_before[1]
    notes.append(f"Known: out-of-memory kills {after[0]} during the job: {kills}.")
    if kills:
        return [*notes, "Likely: the out-of-memory killer. Use less host memory per rank."]
    return [*notes, "Likely: a person, a scheduler or a memory monitor sent it."]


def _bus_error() -> list[str]:
    try:
        disk = os.statvfs("/dev/shm")
    except OSError:
        return []
    free, total = disk.f_bavail * disk.f_frsize, disk.f_blocks * disk.f_frsize
    known = f"Known: /dev/shm has {wording.size(free)} free of {wording.size(total)}."
    if free < min(total / 2, 2**30) or total <= 2**28:
        return [
            known,
            "Likely: shared memory ran out. Enlarge it, as with `docker run --shm-size`.",
        ]
    return [known, "Likely: a mapped file was truncated, or its disk is full."]
