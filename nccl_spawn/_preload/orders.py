"""What a fork server is asked. Each order brings a socket of its own, for the answer."""

from typing import NamedTuple

from .._system.process import Process
from .traits import Traits

# A variable that only takes up room in /proc/PID/environ, for a rank to write its own over.
ROOM = "NCCL_SPAWN_ROOM", " " * 2048


class Begin(NamedTuple):
    """The first."""

    owner: Process
    command: tuple[str, ...]
    runs_exit_handlers: bool  # else those of its modules belong to the ranks alone


class Load(NamedTuple):
    """A pickled call, which imports something. It may return a function to call in each rank."""

    call: bytes


class Settle(NamedTuple):
    """Follows the last Load."""


class ForkRank(NamedTuple):
    """The new rank then reads Handover from the same socket."""

    entry: bytes  # a pickled function, which takes the descriptors and does not return
    traits: Traits
    as_orphan: bool  # so that the owner, a subreaper, becomes its parent


class Handover(NamedTuple):
    """Sent once for each batch of descriptors. The last says which standard streams they end in."""

    streams: tuple[int, ...] | None = None


class Reap(NamedTuple):
    """The answer is the exit code and the peak memory. Until then the pid cannot be reused."""

    pid: int


class Answer(NamedTuple):
    refusal: str = ""
    pid: int = 0  # to ForkRank
    files: tuple[str, ...] = ()  # to Settle: those that the imports have loaded
