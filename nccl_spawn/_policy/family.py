"""Which of the processes below a rank get a stop's signal.

torchrun signals a rank's whole process group, so a trainer behind a shell is reached. But that also
kills the trainer's loader workers, and doubles the signal that a wrapper forwards. So we go down
from the rank, and leave out those whom their parent will look after.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from signal import SIGINT, SIGQUIT, SIGTERM
from typing import Literal, NamedTuple

# A helper is a fork of a Python, or a child of multiprocessing. A loader's worker is one too.
Role = Literal["program", "helper", "loader"]


class Relative(NamedTuple):
    """What could be learnt of a process in a rank's session."""

    pid: int
    born: int
    parent: int
    group: int
    command: str
    runs: Literal["python", "shell", "other"]
    role: Role
    catches: frozenset[int]
    ignores: frozenset[int]
    may_kill: bool  # a shell whose script has a `kill`


class Family:
    """Parents come first, so that a shell does not go on to its next command."""

    def __init__(self, members: Sequence[Relative], signum: int) -> None:
        self._members, self._signum = members, signum
        self._children = defaultdict(list)
        for each in members:
            self._children[each.parent].append(each)

    def below_rank(self, rank: int, spare_helpers: bool) -> Iterator[Relative]:
        """With the orphans of its session."""
        pids = {each.pid for each in self._members}
        for each in self._members:
            if each.pid == rank:
                yield from self._below(each)
            elif each.parent not in pids and (each.role == "program" or not spare_helpers):
                yield from (each, *self._below(each))

    def from_children(self, rank: int, pids: Collection[int]) -> Iterator[Relative]:
        for each in self._children[rank]:
            if each.pid in pids:
                yield from (each, *self._below(each))

    def _below(self, parent: Relative) -> Iterator[Relative]:
        may_save = parent.runs == "python" and self._signum in parent.catches | parent.ignores
        for child in self._children[parent.pid]:
            branch = [child, *self._below(child)]
            if self._is_wanted(parent, branch) if may_save else not self._forwards(parent, child):
                yield from branch

    def _is_wanted(self, python: Relative, branch: list[Relative]) -> bool:
        """Below a Python that may yet save, only a program with a handler has a use for it."""
        child = branch[0]
        is_plain = SIGTERM in python.catches - child.catches  # all catch SIGINT
        if child.role == "loader" or (child.role == "helper" and is_plain):
            return False
        return child.group == python.group and any(self._signum in each.catches for each in branch)

    def _forwards(self, parent: Relative, child: Relative) -> bool:
        """If this is wrong and the parent exits, the child's turn comes with the rank's end."""
        if self._signum not in parent.catches:
            return False
        if parent.runs == "shell":  # a trap waits for a foreground child. `&` ignores SIGQUIT
            return SIGQUIT in child.ignores and parent.may_kill
        return self._signum not in (SIGINT, SIGQUIT)  # most wrappers leave these to the terminal
