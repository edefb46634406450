"""Ends whatever is left of a job."""

import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from .pristine import time
from .process import Process, Stat
from .signals import END_LOADER
from .stopwatch import Stopwatch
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


def describe(members: Iterable[Process]) -> tuple[Leftover, ...]:
    def command(process: Process) -> str:
        """One that is exiting has lost its arguments, so give its name, as `ps` does."""
        return " ".join(process.argv()) or f"[{process.name()}]"

    return tuple(Leftover(each.pid, command(each)) for each in sorted(members))


def wait_until_gone(
    find: Callable[[], Members],
    seconds: float,
    *,
    each_round: Callable[[Members], None] = lambda members: None,
    give_up: Callable[[], bool] = lambda: False,
) -> Members:
    """Return what remains after `seconds`, or when `give_up` says so."""
    stopwatch, pause = Stopwatch(), 0.001
    # One scan can miss a process that forks and exits, so it takes three to believe in none.
    while members := find() or find() or find():
        each_round(members)
        if give_up() or stopwatch.elapsed >= seconds:
            break
        time.sleep(pause)
        stopwatch.lap(pause)
        pause = min(2 * pause, 0.05)
    return members


def sweep(
    tree: Tree,
    spare: Callable[[Process], bool] = lambda process: False,
    hurry: Callable[[], bool] = lambda: False,
) -> Swept:
    """SIGTERM, a wait, SIGKILL, a wait. Cleaners and inner jobs' guardians go last."""

    def everyone() -> Members:
        return {process: now for process, now in tree.members().items() if not spare(process)}

    def workers() -> Members:
        return {process: now for process, now in everyone().items() if is_worker(process)}

    def cleaners() -> Members:
        return {process: now for process, now in everyone().items() if is_cleaner(process)}

    def kill(members: Members) -> None:
        for process, now in members.items():
            process.send(signal.SIGKILL)
            if now.group not in shared and tree.is_own_session(now.session):
                with suppress(OSError):  # a group is killed atomically, so no fork outruns it
                    os.killpg(now.group, signal.SIGKILL)

    if not wait_until_gone(everyone, 0):
        return Swept()
    left = wait_until_gone(workers, SETTLE)
    leftovers = describe(left)
    for process in left:
        process.send(signal.SIGTERM, END_LOADER, signal.SIGCONT)
    wait_until_gone(workers, TERM_WAIT, give_up=hurry)
    shared = {now.group for p, now in tree.members().items() if spare(p) or not is_worker(p)}
    if not (survivors := wait_until_gone(workers, KILL_WAIT, each_round=kill)):
        wait_until_gone(cleaners, CLEANER_WAIT, each_round=resume)
    survivors = wait_until_gone(everyone, SETTLE if survivors else KILL_WAIT, each_round=kill)
    return Swept(leftovers, describe(survivors))


def resume(members: Iterable[Process]) -> None:
    for process in members:
        process.send(signal.SIGCONT)
