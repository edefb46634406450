"""How ranks name a process group to their supervisor."""

from typing import NamedTuple


class GroupKey(NamedTuple):
    backend: str  # "nccl" or "gloo"; a group that has both has two keys
    name: str  # torch's, which disjoint groups can share
    members: int  # a digest of its ranks


# How many operations a rank has entered in each of its groups.
Counts = dict[GroupKey, int]
