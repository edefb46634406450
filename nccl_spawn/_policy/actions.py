"""What the policy can order. Ranks are given by local rank, except in what is shown."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from .._protocol.abort_mark import Mark
from .._protocol.records import record
from .._system.sweep import Leftover
from .outcome import Outcome, Straggler
from .state import NodeView, Occasion, RankView, State, Stop
from .waits.verdicts import Hang


@record
class Begin(NamedTuple):
    """A stop has begun."""

    stop: Stop


@record
class Send(NamedTuple):
    rank: int
    signum: int
    # Cut off: neither it nor an ancestor is in the group of a process that we have launched.
    to: Literal["rank", "group", "rest of group", "handlers in group", "rank, if cut off"] = "rank"
    but: frozenset[int] = frozenset()  # pids that have had it


@record
class OfferCtrlC(NamedTuple):
    """To the helpers, which the groups' signal has missed. One takes it if its code catches it."""


@record
class ListRemaining(NamedTuple):
    """The job's processes, but for helpers, which end with their parents."""


@record
class Tell(NamedTuple):
    rank: int
    message: object


@record
class Kill(NamedTuple):
    rank: int
    with_group: bool = False


@record
class KillTheRest(NamedTuple):
    """Whatever else belongs to the job, with no SIGTERM first."""


@record
class Dump(NamedTuple):
    """Have faulthandler write the rank's stacks."""

    rank: int


@record
class AskWorkers(NamedTuple):
    """Have the processes below these ranks write theirs."""

    ranks: tuple[int, ...]
    by_signal: bool  # which needs no GIL


@record
class ReadWorkers(NamedTuple):
    """What they have written."""


@record
class Measure(NamedTuple):
    """Read the ranks' paces, and what these processes have used."""

    pids: tuple[int, ...]
    is_scan: bool  # and every other process of the job


@record
class Sample(NamedTuple):
    """Read how much CPU time the rank has used."""

    rank: int


@record
class ReadDump(NamedTuple):
    rank: int


@record
class CountSteps(NamedTuple):
    """Hold the calls of should_stop() until the last step is set, and count them.

    Repeated until it is answered, since a rank may be inside one.
    """


@record
class SetLastStep(NamedTuple):
    call: int


@record
class Show(NamedTuple):
    occasion: Occasion
    views: tuple[RankView, ...]
    hang: Hang


@record
class Notice(NamedTuple):
    """Say what a slow stop waits for."""

    places: Mapping[int, str]  # by rank
    nodes: tuple[int, ...] = ()
    processes: tuple[Leftover, ...] = ()


@record
class SayStraggler(NamedTuple):
    straggler: Straggler


@record
class SetMark(NamedTuple):
    mark: Mark


@record
class Nudge(NamedTuple):
    """Have the rank's main thread read the mark before it runs any more Python."""

    rank: int


@record
class Share(NamedTuple):
    view: NodeView


@record
class Finish(NamedTuple):
    """The attempt is over. With `again`, the state is already that of the next."""

    outcome: Outcome
    again: Literal["restart", "resize"] | None
    is_spoken_for: bool = False  # another node tells the cause, in the same log
    requeues: bool = False
    imports: Mapping[str, float] = {}  # the seconds of the slow ones


@record
class Admit(NamedTuple):
    """The answer to Knocked. A rank that was in another world moves."""

    pid: int
    world: int
    local_rank: int
    seat: int
    size: int
    is_whole: bool


@record
class Refuse(NamedTuple):
    pid: int


@record
class Leave(NamedTuple):
    """A world has no rank left on this node."""


@record
class ListUnwatched(NamedTuple):
    """The answer is Unwatched."""


@record
class SayUnwatched(NamedTuple):
    processes: tuple[Leftover, ...]


@record
class InWorld(NamedTuple):
    world: int
    action: "Action"


Action = (
    (Begin | Send | Tell | Kill | KillTheRest | CountSteps | SetLastStep)
    | (Dump | ReadDump | Sample | AskWorkers | ReadWorkers | Measure)
    | (SetMark | Nudge | ListRemaining | OfferCtrlC)
    | (Show | Notice | SayStraggler)
    | (Admit | Refuse | Leave | ListUnwatched | SayUnwatched | InWorld)
    | (Share | Finish)
)
Result = tuple[State, tuple[Action, ...]]
