"""What can happen to a job. Ranks are given by local rank."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from .._protocol.messages import Frame, Knock
from .._protocol.paces import Pace
from .._protocol.records import record
from .._system.sweep import Leftover
from .outcome import Gpu
from .state import Death, NodeView, Occasion, Use, Worker


@record
class Tick(NamedTuple):
    """Time has passed, or a batch of events is complete."""


@record
class Frozen(NamedTuple):
    """The supervisor has just been paused for so long, and most likely its ranks with it."""

    seconds: float


@record
class Signalled(NamedTuple):
    signum: int
    source: str = "handler"  # one Ctrl-C can reach us twice, through a handler and the relay


@record
class StopAsked(NamedTuple):
    """By `nccl-jobs`."""

    at_once: bool = False


@record
class PictureAsked(NamedTuple):
    occasion: Occasion


@record
class Halt(NamedTuple):
    """The caller has raised or is exiting, the launch has failed, or the supervisor itself has."""

    reason: Literal["caller", "launch", "internal"]
    text: str = ""


@record
class Joining(NamedTuple):
    active: bool
    grace_period: float | None = None


@record
class Placed(NamedTuple):
    """This node has its place in an attempt, and may launch."""

    first_rank: int = 0
    node: int = 0
    nodes: int = 1
    restarts: int = 0
    size: int = 0  # the ranks of all nodes, if there are several
    speaker: int | None = None  # as in State


@record
class Launched(NamedTuple):
    """The next rank has been started."""

    pid: int


@record
class Said(NamedTuple):
    rank: int
    message: object


@record
class Dumped(NamedTuple):
    """The answer to ReadDump."""

    rank: int
    frames: tuple[Frame, ...]


@record
class WorkersSeen(NamedTuple):
    """The answer to ReadWorkers."""

    workers: Mapping[int, tuple[Worker, ...]]  # by rank


@record
class Measured(NamedTuple):
    paces: Mapping[int, Pace]  # by rank
    uses: Mapping[int, Use]  # by pid
    is_scan: bool = False


@record
class Sampled(NamedTuple):
    rank: int
    use: Use


@record
class Counted(NamedTuple):
    """The answer to CountSteps."""

    steps: int


@record
class Remaining(NamedTuple):
    """The answer to ListRemaining."""

    processes: tuple[Leftover, ...]


@record
class Exited(NamedTuple):
    rank: int
    death: Death


@record
class Cleared(NamedTuple):
    """The sweep and the GPU check are done."""

    epoch: float = 0.0  # time.time() less time.monotonic()
    leftovers: tuple[Leftover, ...] = ()
    survivors: tuple[Leftover, ...] = ()
    gpus: tuple[Gpu, ...] = ()


@record
class NodeSaid(NamedTuple):
    node: int
    view: NodeView


@record
class NodeLost(NamedTuple):
    node: int
    at: float  # time.time()
    how: str


@record
class NodeWaits(NamedTuple):
    """A new node wants to join."""


@record
class Knocked(NamedTuple):
    """A process that we did not launch is about to make a default group."""

    pid: int
    knock: Knock
    group: int = 0
    ancestors: tuple[int, ...] = ()
    is_tested: bool = False  # a test within the job has started it


@record
class Unwatched(NamedTuple):
    """These have made a group, and cannot report to us."""

    processes: tuple[Leftover, ...]


@record
class InWorld(NamedTuple):
    world: int
    event: "Event"


Event = (
    (Tick | Frozen | Signalled | Halt | Joining | Placed | Launched | Cleared)
    | (Said | Dumped | Sampled | Counted | Exited | Remaining)
    | (WorkersSeen | Measured)
    | (StopAsked | PictureAsked)
    | (Knocked | Unwatched | InWorld)
    | (NodeSaid | NodeLost | NodeWaits)
)
