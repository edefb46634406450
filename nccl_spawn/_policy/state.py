"""The policy's vocabulary: its state, the events that it is fed and the actions that it orders."""

from typing import Literal, NamedTuple

from .._protocol.messages import Progress
from .._protocol.settings import Settings

# "remote": another node has begun the stop. "lost": it cannot be reached. "resize": one joins.
Reason = Literal["signal", "failure", "timeout", "caller", "launch", "remote", "lost", "resize"]


class Stop(NamedTuple):
    reason: Reason
    signum: int  # what the ranks are sent
    at: float
    grace: float
    rank: int | None = None  # the rank that was signalled, if the launcher was not


class Rank(NamedTuple):
    alive: bool = True
    handlers: frozenset[int] = frozenset()
    cooperates: bool = False
    debugging: bool = False
    heard: tuple[tuple[int, float], ...] = ()  # signals from others, with when they came
    expected: tuple[int, ...] = ()  # signals from us that it has not yet heard
    signalled: bool = False
    taken: bool = False
    ended: bool = False
    failed: bool = False
    teardown: bool = False
    final: bool = False
    progress: Progress = Progress({})
    busy_at: float = 0.0  # when it last had GPU work queued
    stranded_since: float | None = None
    cut: bool = False
    abort_at: float | None = None
    aborted: bool = False
    holds_nccl: bool = False
    holds_store: bool = False
    killed_at: float | None = None


class Peer(NamedTuple):
    """What matters about a rank, on any node, to those who may wait for it."""

    alive: bool
    progress: Progress


class State(NamedTuple):
    settings: Settings
    ranks: tuple[Rank, ...]
    started: float
    joining_since: float | None = None  # a failure stops the peers only while the caller joins
    grace_period: float | None = None
    failed_at: float | None = None
    stop: Stop | None = None
    interrupt: tuple[str, float] | None = None  # the source and time of the first Ctrl-C
    debugger_interrupt: tuple[str, float] | None = None
    impatient: bool = False
    noticed: bool = False
    passing: tuple[tuple[int, float], ...] = ()
    closing_since: float | None = None
    remote: tuple[Peer, ...] = ()
    remote_closing: bool = True
    over: bool = False


# Events


class Tick(NamedTuple):
    """Time has passed, or a batch of events is complete."""


class Signalled(NamedTuple):
    signum: int
    source: str = "handler"  # one Ctrl-C can reach us twice, through a handler and the relay


class Halt(NamedTuple):
    reason: Reason
    signum: int


class Joining(NamedTuple):
    active: bool
    grace_period: float | None = None


class Said(NamedTuple):
    rank: int
    message: object


class Exited(NamedTuple):
    rank: int
    code: int | None  # None if it never started


class Remote(NamedTuple):
    peers: tuple[Peer, ...]
    closing: bool


Event = Tick | Signalled | Halt | Joining | Said | Exited | Remote


# Actions


class Begin(NamedTuple):
    stop: Stop


class Send(NamedTuple):
    rank: int
    signum: int


class Tell(NamedTuple):
    rank: int
    message: object


class Show(NamedTuple):
    heading: str


class Notice(NamedTuple):
    ranks: tuple[int, ...]


class Kill(NamedTuple):
    rank: int


Action = Begin | Send | Tell | Show | Notice | Kill
Result = tuple[State, tuple[Action, ...]]
