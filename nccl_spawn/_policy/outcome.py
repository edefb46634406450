"""How a job ended, and who is to blame."""

import signal
from enum import IntEnum
from typing import Literal, NamedTuple

from .._protocol.messages import Frame
from .._protocol.sightings import Handled, Sighting
from .._system.sweep import Leftover
from .waits.verdicts import Hang

# docs/report.md says what each means. "remote": another node has begun the stop, and has the cause.
Reason = Literal[
    "signal",
    "failure",
    "timeout",
    "hang",
    "caller",
    "launch",
    "internal",
    "remote",
    "lost",
    "resize",
    "command",
]
End = Literal[
    "finished", "raised", "exited", "signalled", "stopped", "killed", "hung", "not_started"
]
# Any other cause beats these. A node is often lost to a signal, and a resize is no way to end.
_WEAK = {"resize": 1, "lost": 2}

UNFINISHED = "an unfinished NCCL collective, which had to be aborted"


class Blame(IntEnum):
    """Lower is likelier to be the cause."""

    OWN = 0
    COMMUNICATION = 1  # probably the echo of a peer's end
    AFTER_STOP = 2  # it failed while it was being stopped
    NONE = 3


class RankEnd(NamedTuple):
    rank: int
    pid: int | None
    end: End
    exit_code: int | None  # negative for a signal
    blame: int = Blame.NONE
    at: float = 0.0  # time.time(), so that nodes can be compared
    summary: str = ""
    traceback: str = ""
    notes: tuple[str, ...] = ()
    stack: tuple[Frame, ...] = ()
    peak_memory: int | None = None
    aborted: bool = False
    host: str = ""
    unfinished: bool = False  # it ended with a collective of its own that had to be aborted
    where: str = ""  # of its error
    handled: Handled | None = None  # it was stuck in this error's clean-up until the stop
    parting: Sighting | None = None  # how far it had got when it ended its groups
    left_at: float = 0.0  # when that was
    found: tuple[Frame, ...] = ()  # where it was when a failure began the stop
    was_waiting: bool = False  # for its peers: then, or at its SIGABRT
    wait_before_abort: Sighting | None = (
        None  # its last on NCCL, if SIGABRT or torch's abort has ended it
    )
    is_hidden: bool = False  # its wrapper has exited with 0


class Cause(NamedTuple):
    kind: Reason | Literal["success"]
    at: float = 0.0
    signum: int | None = None
    rank: int | None = None
    text: str = ""
    hang: Hang | None = None


class Gpu(NamedTuple):
    number: int
    uuid: str | None
    state: str  # freed, held or unknown
    detail: str
    holders: tuple[int, ...] = ()


class Straggler(NamedTuple):
    rank: int
    host: str
    share: float  # of the others' time
    where: str
    awaits_loader: bool = False  # there it waits for a data loader's workers


class Outcome(NamedTuple):
    causes: tuple[Cause, ...] = ()  # other than failed ranks
    ranks: tuple[RankEnd, ...] = ()
    leftovers: tuple[Leftover, ...] = ()
    survivors: tuple[Leftover, ...] = ()
    gpus: tuple[Gpu, ...] = ()
    nodes_with_survivors: tuple[int, ...] = ()  # other than this one
    early_exit: Hang | None = None  # the first failure came of a rank that had left early
    latecomers: tuple[int, ...] = ()  # it was a timeout, in a wait for these
    stragglers: tuple[Straggler, ...] = ()
    wrappers: tuple[RankEnd, ...] = ()  # scripts that have raised after the ranks below them
    status: int | None = None  # of a command that launches the ranks, and has ended by itself

    @property
    def leaks(self) -> bool:
        return bool(self.survivors or self.nodes_with_survivors)

    @property
    def failures(self) -> list[RankEnd]:
        """The likeliest cause first."""
        failed = (rank for rank in self.ranks if rank.blame != Blame.NONE)
        return sorted(failed, key=lambda rank: (rank.blame, rank.at, rank.rank))

    @property
    def cause(self) -> Cause:
        stops = sorted(self.causes, key=lambda cause: (_WEAK.get(cause.kind, 0), cause.at))
        for rank in self.failures[:1]:
            if not stops or (rank.blame == Blame.OWN and rank.at < stops[0].at):
                culprit = self.early_exit.culprit if self.early_exit else rank.rank
                culprit = next(iter(self.latecomers), culprit)
                return Cause("failure", rank.at, rank=culprit, hang=self.early_exit)
        return stops[0] if stops else Cause("success")

    @property
    def exit_status(self) -> int:
        cause = self.cause
        if self.status is not None:
            return self.status
        if cause.kind == "failure":
            first = self.failures[0]
            # Such a rank may have died by a signal, but only because we raised in it.
            code = 1 if first.unfinished else first.exit_code or 1
            return code if code > 0 else 128 - code
        if cause.kind == "signal":
            return 128 + (cause.signum or signal.SIGTERM)
        if cause.kind in ("timeout", "hang"):
            return 124
        return int(cause.kind != "success" or self.leaks)
