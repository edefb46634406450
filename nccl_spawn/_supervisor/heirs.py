"""Passes a stop's signal on to the processes below a rank, and tracks those that handle it.

torchrun signals a rank's whole process group, so a trainer behind a shell is reached. But that also
kills the trainer's loader workers, and doubles the signal that a wrapper forwards. So we go down
from the rank, and leave out those whom their parent will look after.
"""

import os
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from signal import SIGBUS, SIGCONT, SIGILL, SIGINT, SIGQUIT, SIGSEGV, SIGTERM

from .._policy.events import Heirs
from .._system.pristine import time
from .._system.process import Process, Stat, read, stat
from .._system.signals import NUDGE
from .._system.sweep import describe, is_worker
from .._system.tree import Tree, pids_by_session

_SHELLS = {"sh", "ash", "bash", "busybox", "dash", "ksh", "mksh", "zsh"}
_LONGEST_SCRIPT = 1 << 20
_FRESH = 0.05  # all ranks are signalled at once, and share one look at /proc


class Family:
    """The processes in one rank's session."""

    def __init__(self, members: dict[Process, Stat], signum: int) -> None:
        self._members, self._signum = members, signum
        self._children = defaultdict(list)
        for process, now in members.items():
            self._children[now.parent].append(process)

    def recipients(self, rank: Process, spare_helpers: bool) -> Iterator[Process]:
        """Parents first, so that a shell does not go on to its next command."""
        pids = {process.pid for process in self._members}
        for process, now in self._members.items():
            if process == rank:
                yield from self._below(rank)
            elif now.parent not in pids and not (spare_helpers and self._is_helper(process)):
                yield from (process, *self._below(process))

    def _below(self, parent: Process) -> Iterator[Process]:
        signum = self._signum
        lives_on = parent.catches(signum) or parent.ignores(signum)
        is_trainer = lives_on and _program(parent).startswith("python")
        for child in self._children[parent.pid]:
            branch = [child, *self._below(child)]
            if self._is_wanted(parent, branch) if is_trainer else not self._forwards(parent, child):
                yield from branch

    def _is_wanted(self, python: Process, branch: list[Process]) -> bool:
        """Below a Python that may yet save, only a program with a handler has a use for it."""
        child = branch[0]
        is_plain = python.catches(SIGTERM) and not child.catches(SIGTERM)  # all catch SIGINT
        if self._is_helper(child) and (is_plain or _is_loader(child)):
            return False
        same_group = self._members[child].group == self._members[python].group
        return same_group and any(each.catches(self._signum) for each in branch)

    def _forwards(self, parent: Process, child: Process) -> bool:
        """If this is wrong and the parent exits, the child's turn comes with the rank's end."""
        if not parent.catches(self._signum):
            return False
        if _program(parent) in _SHELLS:  # a trap waits for a foreground child. `&` ignores SIGQUIT
            return child.ignores(SIGQUIT) and _mentions_kill(parent)
        return self._signum not in (SIGINT, SIGQUIT)  # most wrappers leave these to the terminal

    def _is_helper(self, process: Process) -> bool:
        """A fork of a Python, or a child that multiprocessing has started."""
        is_fork = self._members[process].forked and _program(process).startswith("python")
        return is_fork or "from multiprocessing" in " ".join(process.argv())


def _is_loader(process: Process) -> bool:
    """By torch's handlers. faulthandler has those too, and SIGILL, so then only the name tells."""
    has_handlers = all(map(process.catches, (SIGTERM, SIGBUS, SIGSEGV)))
    return has_handlers and (not process.catches(SIGILL) or process.name() == "pt_data_worker")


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


class Succession:
    """No process is signalled twice. An heir is one that was signalled and has a handler."""

    def __init__(self, tree: Tree, spare_helpers: bool) -> None:
        self._tree, self._spare_helpers = tree, spare_helpers
        self._signalled: set[Process] = set()
        self._heirs: list[Process] = []
        self._sessions: dict[int, list[int]] = {}
        self._fresh_until = float("-inf")

    def pass_down(self, rank: Process, signum: int) -> Heirs:
        members = self._session_of(rank)
        recipients = list(Family(members, signum).recipients(rank, self._spare_helpers))
        for process in recipients:
            if process not in self._signalled:
                self._signalled.add(process)
                self._heirs += [process] * process.catches(signum)
                process.send(signum, SIGCONT)
        return Heirs(describe(self._heirs))

    def poll(self) -> Iterator[Heirs]:
        alive = [process for process in self._heirs if process.stat()]
        if alive != self._heirs:
            self._heirs = alive
            yield Heirs(describe(alive))

    def _session_of(self, rank: Process) -> dict[Process, Stat]:
        try:
            os.killpg(rank.pid, 0)
        except ProcessLookupError:
            return {}
        except PermissionError:
            pass
        # A rank that has been reaped may have started something since the last look.
        if (began := time.monotonic()) > self._fresh_until or not stat(rank.pid):
            self._sessions, now = pids_by_session(), time.monotonic()
            self._fresh_until = now + max(_FRESH, 10 * (now - began))
        found = self._tree.marked(self._sessions.get(rank.pid, ()))
        return {
            process: now
            for process, now in found.items()
            # A rank's fork has our handlers for a moment, and drops a signal that comes then.
            if is_worker(process)
            and (process == rank or not (now.forked and process.catches(NUDGE, if_unlisted=False)))
        }
