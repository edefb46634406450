"""How ranks name a process group to their supervisor."""

from collections.abc import Iterable
from typing import NamedTuple


class GroupKey(NamedTuple):
    backend: str  # "nccl" or "gloo"; a group that has both has two keys
    name: str  # torch's, which disjoint groups can share
    members: int  # a digest of its ranks
    size: int


Groups = frozenset[GroupKey]
# How many operations a rank has entered in each of its groups.
Counts = dict[GroupKey, int]
UNCOUNTED = -1  # the backend has no count, or one that cannot be compared


def of_backend(backend: str, keys: Iterable[GroupKey]) -> Groups:
    return frozenset(key for key in keys if key.backend == backend)
