"""The processes that tests have started, and when each becomes a leak.

Its owner cannot be found, so a process is given all the time in which an owner could still act.

One that ends by itself before then is missed. One whose handle was dropped must be exempted, if an
exit handler or a session's fixture with no value ends it by its pid.
"""

import gc
import os
import sys
from collections.abc import Callable, Iterator, Sequence
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from .._system.process import Process
from .._system.sweep import Leftover, Members, describe, is_worker, sweep, wait_until_gone
from .._system.tree import Tree
from . import handles

_ON_ITS_WAY = 2.0  # for a process that was told to end, and not waited for


class Origin(NamedTuple):
    nodeid: str = ""  # none: an import or a hook
    location: tuple[str, int | None, str] = ("", None, "")
    fixture: str = ""
    is_exempt: bool = False


class _Suspect(NamedTuple):
    origin: Origin
    keepers: tuple[Any, ...]  # fixtures that may know it by other means than its handle


Leaks = dict[Origin, tuple[Leftover, ...]]


def is_helper(process: Process) -> bool:
    """Python's, torch's and our own, which end when their clients have."""
    now = process.stat()
    # A fork server's children have its command line, but are not our children.
    is_server = "multiprocessing.forkserver import main" in " ".join(process.argv())
    return not is_worker(process) or (is_server and now is not None and now.parent == os.getpid())


class Suspects:
    def __init__(self, tree: Tree, patterns: Sequence[str], ends_leaks: bool) -> None:
        self._tree, self._patterns, self._ends_leaks = tree, patterns, ends_leaks
        self._members: Members = {}
        self._suspects: dict[Process, _Suspect] = {}
        self._needs_collection = False

    def note(self, origin: Origin, keepers: tuple[Any, ...] = ()) -> None:
        """What has appeared since the last call is this origin's, even in another's pool."""
        self._members = self._tree.members()
        known, new = self._suspects, _Suspect(origin, keepers)
        self._suspects = {process: known.get(process, new) for process in self._members}
        self._needs_collection |= not self._suspects.keys() <= known.keys()

    def is_allowed(self, command: str) -> bool:
        program, space, rest = command.partition(" ")
        forms = command, os.path.basename(program) + space + rest
        return any(fnmatchcase(form, pattern) for form in forms for pattern in self._patterns)

    def dropped(self) -> Leaks:
        """Those whose handle is gone, as are the fixtures that could have ended them."""
        self._collect_garbage()
        pids = handles.dropped()

        def is_dropped(process: Process) -> bool:
            origin, keepers = self._suspects[process]
            is_kept = any(each.cached_result for each in keepers)
            return process.pid in pids and bool(origin.nodeid) and not is_kept

        return self._condemn(is_dropped)

    def unowned(self) -> Leaks:
        """For when all fixtures have ended: the dropped, and those that have left their parent."""
        self._needs_collection = bool(self._suspects)
        leaks = self.dropped()

        def is_detached(process: Process) -> bool:
            *_, top = self._line(process)
            is_ours = self._members[top].parent == os.getpid()
            return top == process and not is_ours and bool(self._suspects[process].origin.nodeid)

        for origin, more in self._condemn(is_detached).items():
            leaks[origin] = leaks.get(origin, ()) + more
        return leaks

    def awaited(self) -> Leaks:
        self.note(Origin())
        pids = handles.awaited_at_exit()
        return self._condemn(lambda process: process.pid in pids, ends_exempt=True)

    def remaining(self) -> Leaks:
        self.note(Origin())
        return self._condemn(lambda process: True)

    def are_gone(self) -> bool:
        self.note(Origin())
        return all(map(is_helper, self._members))

    def _collect_garbage(self) -> None:
        """Only after a test that has started something: with torch it takes a tenth of a second."""
        if self._needs_collection and not all(map(is_helper, self._members)):
            for name in ("last_type", "last_value", "last_traceback", "last_exc"):
                vars(sys).pop(name, None)  # pytest keeps a failed test's frames there
            gc.collect()
        self._needs_collection = False

    def _line(self, process: Process) -> Iterator[Process]:
        """It and its forebears among the suspects."""
        by_pid = {each.pid: each for each in self._members}
        step: Process | None = process
        while step:
            yield step
            step = by_pid.pop(self._members[step].parent, None)

    def _is_exempt(self, process: Process) -> bool:
        return any(
            self._suspects[each].origin.is_exempt or self.is_allowed(" ".join(each.argv()))
            for each in self._line(process)
            if not is_helper(each)
        )

    def _condemn(self, is_due: Callable[[Process], bool], ends_exempt: bool = False) -> Leaks:
        due = {each for each in self._members if is_due(each) and not is_helper(each)}
        blamed = {each for each in due if not self._is_exempt(each)}
        if blamed:
            alive = wait_until_gone(
                lambda: {p: now for p in blamed if (now := p.stat())}, _ON_ITS_WAY
            )
            blamed = set(alive)
        doomed = due if ends_exempt else blamed
        family = {each for each in self._members if not doomed.isdisjoint(self._line(each))}
        leaks: Leaks = {}
        for process in sorted(family):
            origin = self._suspects[process].origin
            if process.stat() and not is_helper(process) and not self._is_exempt(process):
                leaks[origin] = leaks.get(origin, ()) + describe([process])
        for process in family:  # each is told of once
            self._suspects[process] = _Suspect(Origin(is_exempt=True), ())
        if family and self._ends_leaks:
            sweep(self._tree, lambda process: process not in family)
        return leaks
