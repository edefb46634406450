"""Ends whatever is left of a job."""

import os
import signal
import time
from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from .process import Process, Stat, read
from .signals import END_LOADER
from .tree import Marker, Tree

SETTLE = 0.1  # for what is already on its way out
TERM_WAIT = 2.0
KILL_WAIT = 5.0
CLEANER_WAIT = 5.0

Members = dict[Process, Stat]


class Leftover(NamedTuple):
    pid: int
    command: str


class Swept(NamedTuple):
    leftovers: tuple[Leftover, ...] = ()
    survivors: tuple[Leftover, ...] = ()


def is_shm_manager(process: Process) -> bool:
    return process.argv()[0].endswith("torch_shm_manager")


def is_cleaner(process: Process) -> bool:
    """Whether a member frees shared memory when its clients are gone, and then ends by itself."""
    return is_shm_manager(process) or "resource_tracker import main" in " ".join(process.argv())


def is_worker(process: Process) -> bool:
    return not is_cleaner(process) and not Marker.guarded_by(process.argv())


def describe(members: Members) -> tuple[Leftover, ...]:
    def command(process: Process) -> str:
        """One that is exiting has lost its arguments, so give its name, as `ps` does."""
        return " ".join(process.argv()) or f"[{os.fsdecode(read(process.pid, 'comm')).strip()}]"

    return tuple(Leftover(each.pid, command(each)) for each in sorted(members))


def wait_until_gone(
    find: Callable[[], Members], seconds: float, act: Callable[[Members], object] = len
) -> Members:
    """Return what remains after `seconds`, or when `act` returns False."""
    deadline = time.monotonic() + seconds
    pause = 0.001
    # One scan can miss a process that forks and exits, so it takes three to believe in none.
    while members := find() or find() or find():
        if act(members) is False or time.monotonic() >= deadline:
            break
        time.sleep(pause)
        pause = min(2 * pause, 0.05)
    return members


def sweep(
    tree: Tree,
    spare: Callable[[Process], bool] = lambda process: False,
    hurry: Callable[[], bool] = lambda: False,
) -> Swept:
    """SIGTERM, a wait, SIGKILL, a wait. Cleaners and inner jobs' guardians go last."""

    def those(wanted: Callable[[Process], bool]) -> Callable[[], Members]:
        return lambda: {p: now for p, now in tree.members().items() if wanted(p) and not spare(p)}

    def kill(members: Members) -> None:
        for process, now in members.items():
            process.send(signal.SIGKILL)
            if now.group not in shared and tree.is_own_session(now.session):
                with suppress(OSError):  # a group is killed atomically, so no fork outruns it
                    os.killpg(now.group, signal.SIGKILL)

    everyone, workers = those(bool), those(is_worker)
    if not wait_until_gone(everyone, 0):
        return Swept()
    left = wait_until_gone(workers, SETTLE)
    leftovers = describe(left)
    for process in left:
        process.send(signal.SIGTERM, END_LOADER, signal.SIGCONT)
    wait_until_gone(workers, TERM_WAIT, lambda _: not hurry())
    shared = {now.group for p, now in tree.members().items() if spare(p) or not is_worker(p)}
    if not (survivors := wait_until_gone(workers, KILL_WAIT, kill)):
        wait_until_gone(
            those(is_cleaner), CLEANER_WAIT, lambda left: [p.send(signal.SIGCONT) for p in left]
        )
    survivors = wait_until_gone(everyone, SETTLE if survivors else KILL_WAIT, kill)
    return Swept(leftovers, describe(survivors))
