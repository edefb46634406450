"""Which of the processes below a rank get a stop's signal.

torchrun signals a rank's whole process group, so a trainer behind a shell is reached. But that also
kills the trainer's loader workers, and doubles the signal that a wrapper forwards. So we go down
from the rank, and leave out those whom their parent will look after.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from signal import SIGINT, SIGQUIT, SIGTERM
from typing import Literal, NamedTuple

from .._protocol.messages import Awaits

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

    @property
    def identity(self) -> tuple[int, int]:
        return self.pid, self.born


class Family:
    """Parents come first, so that a shell does not go on to its next command."""

    def __init__(
        self, members: Sequence[Relative], rank: int, signum: int, trusts_shells: bool = True
    ) -> None:
        self._members = {each.pid: each for each in members}
        self._rank, self._signum, self._trusts_shells = rank, signum, trusts_shells
        self._children = defaultdict(list)
        for each in members:
            self._children[each.parent].append(each)

    def below_rank(self, spare_helpers: bool) -> list[Relative]:
        """With the orphans of its session."""
        found: list[Relative] = []
        for each in self._members.values():
            if each.pid == self._rank:
                found += self._below(each)
            elif each.parent not in self._members and (each.role == "program" or not spare_helpers):
                found += [each, *self._below(each)]
        return found

    def awaited(self, awaits: Awaits, as_torchrun: bool) -> list[Relative]:
        """start_processes signals no child, so there only a handler makes it worth the harm."""
        works_on = awaits.reaction in ("handles", "cooperates")
        if works_on and not as_torchrun:
            return []
        children = [each for each in self._children[self._rank] if each.role != "loader"]
        named = [each for each in children if each.pid in awaits.pids]
        # As in `for child in children: child.wait()`. But a handler may have begun a save by now.
        if as_torchrun and awaits.which == "each" and not works_on:
            kinds = {(each.role, each.runs) for each in named}
            named = [each for each in children if (each.role, each.runs) in kinds]
        found = []
        for child in named:
            branch = [child, *self._below(child)]
            if as_torchrun or awaits.which == "spawn" or self._has_handler(branch):
                found += branch
        return found

    def descends(self, member: Relative, pids: Collection[int]) -> bool:
        for _ in self._members:  # no more: a survey is not one instant, so pids might form a ring
            if member.parent in pids or member.parent not in self._members:
                break
            member = self._members[member.parent]
        return member.parent in pids

    def _has_handler(self, branch: list[Relative]) -> bool:
        return any(self._signum in each.catches for each in branch)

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
        return child.group == python.group and self._has_handler(branch)

    def _forwards(self, parent: Relative, child: Relative) -> bool:
        """If this is wrong and the parent exits, the child's turn comes with the rank's end."""
        if self._signum not in parent.catches:
            return False
        if parent.runs == "shell":  # a trap waits for a foreground child. `&` ignores SIGQUIT
            return self._trusts_shells and SIGQUIT in child.ignores and parent.may_kill
        return self._signum not in (SIGINT, SIGQUIT)  # most wrappers leave these to the terminal
