"""Ends whatever is left of a job.

So that no parent takes a child's end for a finished task, as in `cp new tmp; mv tmp last`, all are
frozen before each signal, and one whose ancestor would survive SIGTERM gets none.
"""

import os
import signal
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from .helper_group import is_helper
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


def _is_fork_server(process: Process) -> bool:
    return "forkserver import main" in " ".join(process.argv()) and is_helper(process.pid)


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
    term_wait: float = TERM_WAIT,
) -> Swept:
    """SIGTERM, a wait, SIGKILL, a wait. Cleaners and inner jobs' guardians go last."""

    def everyone() -> Members:
        return {process: now for process, now in tree.members().items() if not spare(process)}

    def workers() -> Members:
        return {process: now for process, now in everyone().items() if is_worker(process)}

    def cleaners() -> Members:
        return {process: now for process, now in everyone().items() if is_cleaner(process)}

    def terminate(members: Members) -> None:
        """Only those that were there at the start: a new one may be another's clean-up."""
        due = (left.keys() & _unwatched(members)) - terminated
        terminated.update(due)
        send_to_all(due, signal.SIGTERM, END_LOADER, signal.SIGCONT)

    def kill(members: Members) -> None:
        send_to_all(members, signal.SIGKILL)
        for now in members.values():
            if now.group not in shared and tree.is_own_session(now.session):
                with suppress(OSError):  # a group is killed atomically, so no fork outruns it
                    os.killpg(now.group, signal.SIGKILL)

    terminated: set[Process] = set()
    if not wait_until_gone(everyone, 0):
        return Swept()
    left = wait_until_gone(workers, SETTLE)
    # Not those that are ending by themselves, as multiprocessing's fork server does after its rank.
    named = describe(each for each in left if not _is_fork_server(each))
    leftovers = tuple(each for each in named if not each.command.startswith("["))
    resume(left)
    wait_until_gone(workers, term_wait, each_round=terminate, give_up=hurry)
    shared = {now.group for p, now in tree.members().items() if spare(p) or not is_worker(p)}
    if not (survivors := wait_until_gone(workers, KILL_WAIT, each_round=kill)):
        wait_until_gone(cleaners, CLEANER_WAIT, each_round=resume)
    survivors = wait_until_gone(everyone, SETTLE if survivors else KILL_WAIT, each_round=kill)
    return Swept(leftovers, describe(survivors))


def _unwatched(members: Members) -> set[Process]:
    """Those with no ancestor that may outlive SIGTERM, and take their end for a finished task."""
    by_pid = {each.pid: each for each in members}
    survives = {e for e in members if signal.SIGTERM in e.caught(False) | e.ignored()}

    def is_watched(process: Process) -> bool:
        for _ in members:  # no more: a scan is not one instant, so pids might form a ring
            if (parent := by_pid.get(members[process].parent)) is None or parent in survives:
                return parent is not None
            process = parent
        return False

    return {each for each in members if not is_watched(each)}


def send_to_all(processes: Iterable[Process], *signums: int) -> None:
    """As in one instant. Else a shell could see its `cp` end, and go on to the `mv`."""
    oldest_first = sorted(processes, key=lambda each: (each.born, each.pid))
    for signum in (signal.SIGSTOP, *signums):
        for process in oldest_first:
            process.send(signum)


def resume(members: Iterable[Process]) -> None:
    for process in members:
        process.send(signal.SIGCONT)
