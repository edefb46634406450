"""What a warm process is asked. Each order brings a socket of its own, for the answer."""

from typing import NamedTuple

from .._system.process import Process


class WarmUp(NamedTuple):
    """The first. The answer is Forked, with no pid."""

    owner: Process
    command: tuple[str, ...]
    path: list[str]
    argv: list[str]
    modules: tuple[str, ...]
    # A pickled function to call after the imports. It returns one to call in each new rank.
    prepare: bytes | None


class ForkRank(NamedTuple):
    """The answer is Forked. The new rank then reads Handover from the same socket."""


class Handover(NamedTuple):
    """Sent once for each batch of descriptors. The last has the number of standard streams."""

    streams: tuple[int, ...] | None = None


class Reap(NamedTuple):
    """The answer is the exit code and the peak memory. Until then the pid cannot be reused."""

    pid: int
