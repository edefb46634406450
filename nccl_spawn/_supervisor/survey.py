"""Gathers the facts about a rank's session by which the policy passes a signal down."""

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress
from signal import SIGBUS, SIGILL, SIGSEGV, SIGTERM

from .._policy.events import HeirGone
from .._policy.family import Relative, Role
from .._system.pristine import time
from .._system.process import Process, Stat, read, stat
from .._system.signals import NUDGE
from .._system.sweep import describe, is_worker
from .._system.tree import Tree, pids_by_session

_SHELLS = {"sh", "ash", "bash", "busybox", "dash", "ksh", "mksh", "zsh"}
_LONGEST_SCRIPT = 1 << 20
_FRESH = 0.05  # all ranks are signalled at once, and share one look at /proc


class Surveyor:
    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._sessions: dict[int, list[int]] = {}
        self._fresh_until = float("-inf")

    def session_of(self, rank: Process, awaited: Iterable[int]) -> tuple[Relative, ...]:
        """Only processes that carry the job's number, whatever pids the rank has named."""
        try:
            os.killpg(rank.pid, 0)
        except ProcessLookupError:
            return ()
        except PermissionError:
            pass
        # A rank that has been reaped may have started something since the last look.
        if (began := time.monotonic()) > self._fresh_until or not stat(rank.pid):
            self._sessions, now = pids_by_session(), time.monotonic()
            self._fresh_until = now + max(_FRESH, 10 * (now - began))
        found = self._tree.marked([*self._sessions.get(rank.pid, ()), *awaited])
        return tuple(
            _relative(process, now)
            for process, now in found.items()
            if now.session == rank.pid
            and is_worker(process)
            # A rank's fork has our handlers for a moment, and drops a signal that comes then.
            and (process == rank or not (now.forked and process.catches(NUDGE, if_unlisted=False)))
        )


def departures(heirs: Iterable[Relative]) -> Iterator[HeirGone]:
    return (HeirGone(each.pid) for each in heirs if not Process(each.pid, each.born).stat())


def _relative(process: Process, now: Stat) -> Relative:
    program, catches = _program(process), process.caught()
    is_python, is_shell = program.startswith("python"), program in _SHELLS
    [(_, command)] = describe([process])
    role: Role = "program"
    if (now.forked and is_python) or "from multiprocessing" in command:
        role = "loader" if _is_loader(process, catches) else "helper"
    return Relative(
        *process,
        parent=now.parent,
        group=now.group,
        command=command,
        runs="python" if is_python else "shell" if is_shell else "other",
        role=role,
        catches=catches,
        ignores=process.ignored(),
        may_kill=is_shell and _mentions_kill(process),
    )


def _is_loader(process: Process, catches: frozenset[int]) -> bool:
    """By torch's handlers. faulthandler has those too, and SIGILL, so then only the name tells."""
    has_handlers = catches >= {SIGTERM, SIGBUS, SIGSEGV}
    return has_handlers and (SIGILL not in catches or process.name() == "pt_data_worker")


def _mentions_kill(shell: Process) -> bool:
    """A shell's traps cannot be read, but its script can. With no `kill` it forwards nothing."""
    texts = [read(shell.pid, "cmdline")]
    for fd in (255, 10):  # where bash and dash keep it open
        if os.path.isfile(script := f"/proc/{shell.pid}/fd/{fd}"):
            with suppress(OSError), open(script, "rb") as file:
                texts.append(file.read(_LONGEST_SCRIPT))
    return any(b"kill" in text for text in texts)


def _program(process: Process) -> str:
    with suppress(OSError):
        return os.path.basename(os.readlink(f"/proc/{process.pid}/exe"))
    return ""
