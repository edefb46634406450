"""What the policy can order. Ranks are given by local rank, except in what is shown."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from .._protocol.abort_mark import Mark
from .._protocol.messages import Awaits
from .._protocol.records import record
from .family import Relative
from .outcome import Outcome
from .state import NodeView, Occasion, Portrait, State, Stop
from .verdicts import Hang


@record
class Begin(NamedTuple):
    """A stop has begun. Hold the calls of should_stop() until the last step is set."""

    stop: Stop


@record
class Send(NamedTuple):
    rank: int
    signum: int


@record
class Survey(NamedTuple):
    """Look at the processes in a rank's session."""

    rank: int
    awaits: Awaits | None = None  # what the rank has said, if that is the occasion


@record
class PassDown(NamedTuple):
    to: Relative
    signum: int


@record
class Tell(NamedTuple):
    rank: int
    message: object


@record
class Kill(NamedTuple):
    rank: int


@record
class KillTheRest(NamedTuple):
    """Whatever else belongs to the job, with no SIGTERM first."""


@record
class Dump(NamedTuple):
    """Have faulthandler write the rank's stacks."""

    rank: int


@record
class DumpLoaders(NamedTuple):
    """The same for the workers of its data loaders."""

    rank: int


@record
class Sample(NamedTuple):
    """Read how much CPU time the rank has used."""

    rank: int


@record
class ReadDump(NamedTuple):
    rank: int


@record
class CountSteps(NamedTuple):
    """Repeated until it is answered, since a rank may be inside should_stop()."""


@record
class SetLastStep(NamedTuple):
    call: int


@record
class Show(NamedTuple):
    occasion: Occasion
    portraits: tuple[Portrait, ...]
    hang: Hang


@record
class Notice(NamedTuple):
    """Say what a slow stop waits for."""

    places: Mapping[int, str]  # by rank
    nodes: tuple[int, ...] = ()
    heirs: tuple[Relative, ...] = ()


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


Action = (
    (Begin | Send | Tell | Kill | KillTheRest | CountSteps | SetLastStep)
    | (Dump | DumpLoaders | ReadDump | Sample)
    | (Survey | PassDown)
    | (SetMark | Nudge)
    | (Show | Notice)
    | (Share | Finish)
)
Result = tuple[State, tuple[Action, ...]]
