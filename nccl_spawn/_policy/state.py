"""All that is known about a job.

Times here are the job's own: the monotonic clock less the time that the job spent frozen. Those
marked "monotonic" are the clock's, to be compared with what ranks report.
"""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from .._protocol.groups import Groups
from .._protocol.messages import (
    Caught,
    Ended,
    Failure,
    Found,
    Frame,
    Left,
    Level,
    Position,
    Progress,
    Seen,
    Stack,
    Tally,
    Why,
)
from .._protocol.records import record
from .._protocol.settings import Settings
from .._protocol.sightings import Sighting
from .._system.sweep import Leftover
from .outcome import Cause, Outcome, RankEnd, Reason, Straggler
from .waits.verdicts import Hang, Standing

# Each attempt goes through the first four. It prepares until it is placed among the nodes, and
# concludes until the other nodes have said how they ended.
Phase = Literal["preparing", "running", "sweeping", "concluding", "over"]
# Why the ranks' stacks are wanted. "hang" is the hang timeout.
Occasion = (
    Literal["asked", "timeout", "kill", "deadlock", "hang", "stall", "standstill"]
    | Literal["elsewhere", "stall elsewhere"]  # for another node
    | Literal["visit", "glance"]  # for `nccl-jobs`. The job prints nothing
)


class Limits(NamedTuple):
    """A scheduler's."""

    kill_wait: float | None = None  # from its SIGTERM to its SIGKILL
    ends_at: float | None = None  # monotonic: when it will send that SIGTERM


class Rules(NamedTuple):
    """What is fixed for the whole job."""

    settings: Settings
    nprocs: int
    watchdogs: bool = True  # false for commands that do not run our code
    signals_groups: bool = False  # as torchrun does. start_processes signals the ranks alone
    waits_for_the_rest: bool = True  # what outlives the ranks has the grace too
    extra_stops: frozenset[int] = frozenset()  # signals that would otherwise only be passed on
    needs_results: bool = False
    max_restarts: int = 0
    replaces_lost_nodes: bool = False
    host: str = ""
    wraps: bool = False  # one command that starts its own ranks
    is_wrapped: bool = False  # a world below that
    has_grace: bool = True  # the user has set one
    limits: Limits = Limits()
    requeues: bool = False
    is_world: bool = False  # of ranks that we did not launch: see worlds/

    @property
    def is_command_line(self) -> bool:
        return self.signals_groups or self.wraps


class Stop(NamedTuple):
    reason: Reason
    signum: int  # what the ranks are sent
    at: float
    grace: float
    binds: bool = True  # its deadlines hold for every rank, and not only after a fatal signal


class Death(NamedTuple):
    """What was learnt from a rank's process when it ended."""

    code: int | None  # negative for a signal; None if no status reaches us
    peak_memory: int | None = None
    crash: tuple[Frame, ...] = ()
    notes: tuple[str, ...] = ()


class Child(NamedTuple):
    """A process that we have launched. It leads a process group and a session."""

    pid: int
    signalled: Literal["no", "alone", "with its group"] = "no"  # by the stop
    reaped: bool = False


class RankState(NamedTuple):
    """A process that runs the user's code and reports to us."""

    pid: int
    child: int  # the one that it is, or runs below
    seat: int | None = None  # its rank, in a world
    in_childs_group: bool = False  # there: the signal for that process group reaches it
    offered: bool = False  # there: it has been sent the signal, if nobody could pass that on
    ready: bool = False  # its watchdog has started
    mute: bool = False  # it has no channel, or none any more
    muted_at: float = float("-inf")
    cooperates: bool = False
    debugging: bool = False
    progress: Progress = Progress()
    waiting_since: float | None = None  # its main thread, by that report
    threads_wait_since: float | None = None
    position: Position | None = None
    position_at: float = 0.0

    # Signals
    handlers: frozenset[int] = frozenset()
    audible: bool = True  # we hear each signal that reaches a handler set from Python
    heard: tuple[tuple[int, float], ...] = ()  # from others, with when they came
    expected: tuple[int, ...] = ()  # from us, and not yet heard
    signalled_at: float | None = None  # by the stop
    taken: bool = False
    caught: Caught | None = None
    seen_saving: bool = False  # by its stack. A save may hold the GIL, and then tells us nothing
    handled: frozenset[int] = frozenset()  # by handlers of its own, which it may since have removed
    handled_at: float | None = None  # monotonic: its own handler last ran, before any stop
    reached_at: float | None = None  # monotonic: the stop reached the user's code

    # Freeing it
    cut: Groups = frozenset()
    cut_off: bool = False  # from its stores too
    freed_at: float | None = None  # when we last ordered a cut or an abort for its sake
    told_late: bool = False
    wants_abort: Why | None = None
    marked: int = 0  # the last round of aborts for which it has answered
    spoiled: bool = False
    abort_at: float | None = None
    aborted: bool = False
    # Its NCCL work was aborted with no stop: as it ended its groups, or because another rank did.
    unfinished: Literal["own", "echo"] | None = None
    overdue: bool = False  # it is to be killed, once its stack has been shown
    shown: bool = False
    killed_at: float | None = None

    # Stacks
    asked: bool = False  # it owes us one
    last_seen: tuple[Frame, ...] = ()  # at the timeout, or before a kill
    found: Found | None = None  # by the stop

    # Hangs
    has_begun: bool = False  # it has made a group, or has waited to
    began_at: float = 0.0
    joined: bool = False  # it has made one
    moved_at: float = 0.0  # none of its operations has begun or ended later than this
    wait_number: int = 0  # as in Pulse
    blocked_since: float = 0.0
    blocked_at: str = ""
    last_wait: Sighting | None = None  # as Pulse has it, also when that wait is over
    is_aborted_by_torch: bool = False  # its NCCL, since it last made a default group
    stalled_wait: int = -1  # the last that has lasted long enough to be a stall
    looks: int = 0  # in this wait
    looked_at: float = 0.0
    owes_look: bool = False
    seen: Seen = Seen()
    is_steady: bool = False  # it has given that answer twice
    tallies: tuple[Tally, ...] = ()  # the last few

    # Its end
    left: Left | None = None
    unwinding: Failure | None = None
    ended: Ended | None = None
    teardown: bool = False
    final: bool = False
    holds_nccl: bool = False
    holds_store: bool = False
    death: Death | None = None
    died_at: float = 0.0  # monotonic
    ended_in_stop: bool = False
    has_called_exec: bool = False  # or so it seems, since it outlived its channel

    @property
    def alive(self) -> bool:
        return self.death is None

    @property
    def answers(self) -> bool:
        """Whether it has a watchdog that we can reach."""
        return self.alive and self.ready and not self.mute

    @property
    def failed(self) -> bool:
        return self.ended is not None and (self.ended.interrupted or bool(self.ended.failure))


class Peer(NamedTuple):
    """What matters about a rank, on any node, to those who may wait for it."""

    rank: int
    sighting: Sighting | None = None
    gone: bool = False  # it is dead, or has ended its groups
    busy: bool = False  # it has GPU work outstanding
    is_blocked: bool = False  # its main thread, for `abort_after`
    is_still: bool = False  # and nothing else in it can make an operation
    is_unaware: bool = False  # it has no handler, and has yet to take the stop's signal
    position: Position | None = None


Doing = Literal["sleeps", "runs", "waits for the disk", "is stopped"]


class Use(NamedTuple):
    """Of a process, and of its children that have ended."""

    seconds: float  # of CPU time
    bytes: int = 0  # read and written
    doing: Doing = "sleeps"  # its main thread. One that waits for a core runs, too


class Worker(NamedTuple):
    """A process below a rank."""

    frames: tuple[Frame, ...]  # of its main thread, if it has answered
    command: str = ""  # if it cannot be asked


class Load(NamedTuple):
    """Of one rank over one period, as shares of that."""

    rank: int
    host: str
    period: tuple[int, int]  # its last window, and how many it has
    samples: int
    share: float  # in waits
    one_off: float  # in the longest few of those
    places: Mapping[str, float]
    groups: Groups


class RankView(NamedTuple):
    """One rank in a picture."""

    standing: Standing
    stack: Stack | None = None
    silent: bool = False  # its watchdog did not answer
    end: RankEnd | None = None
    workers: tuple[Worker, ...] = ()
    activity: str = ""  # in a stall: "busy", "idle" or "stopped"
    waiting: float | None = None  # its share of time in waits


@record
class NodeView(NamedTuple):
    """What a node tells the others of itself."""

    stop: int | None = None  # the signal that their ranks are to get
    closing: bool = False  # none of its ranks is doing the user's work any more
    peers: tuple[Peer, ...] = ()
    steps: int | None = None  # the most calls of should_stop() that one of its ranks has made
    end: Outcome | None = None
    round: int = 0  # the last round of aborts that it knows of
    why: Why | None = None
    marked: int = 0  # the last round for which its ranks are ready
    standings: tuple[Standing, ...] = ()  # for node 0 alone, while all its ranks are at rest
    loads: tuple[Load, ...] = ()  # for node 0 alone
    deadlock: Hang | None = None  # node 0's verdict
    stragglers: tuple[Straggler, ...] = ()  # likewise
    idle: bool = False  # for the hang timeout
    still: bool = False  # it is at a standstill
    has_begun: bool = False  # one of its ranks has
    has_timed_out: bool = False
    is_for_a_failure: bool = False  # its stop, and that failure is its own
    has_gone_on: bool = False  # see worlds/outliving.py
    stops_ended: int = 0
    wanted: int = 0  # the last picture that it has asked for
    gentle: bool = False  # that is for a stall
    pictured: int = 0  # the last for which it has given its part
    views: tuple[RankView, ...] = ()
    worlds: Mapping[int, "NodeView"] = {}  # of the job's own, by generation


class AbortRound(NamedTuple):
    """One abort of NCCL in the whole job."""

    number: int = 0
    why: Why | None = None
    at: float = 0.0
    stage: Literal["marking", "marked", "begun"] = "begun"


class Inspection(NamedTuple):
    """A picture of the ranks that is being taken."""

    occasions: frozenset[Occasion]
    began: float
    stacks: Mapping[int, Stack]
    number: int = 0  # among the nodes. 0: we need no other node's part
    stage: Literal["asking", "dumping", "reading", "gathering"] = "asking"
    silent: frozenset[int] = frozenset()  # ranks whose watchdogs did not answer
    workers: Mapping[int, tuple[Worker, ...]] = {}
    samples: Mapping[int, tuple[tuple[float, Use], ...]] = {}  # each with its time


class SharedPicture(NamedTuple):
    """Our side of the pictures that the nodes take together. See NodeView."""

    wanted: int = 0
    gentle: bool = False
    served: int = 0
    views: tuple[RankView, ...] = ()
    at: float = 0.0


class HangWatch(NamedTuple):
    """The watch for hangs."""

    own: tuple[Standing, ...] = ()  # while all our ranks are at rest
    own_at: float = 0.0
    judged: tuple[tuple[Standing, ...], Mapping[int, tuple[Standing, ...]]] | None = None
    heard_at: Mapping[int, float] = {}  # when each node's standings came
    deadlock: Hang | None = None
    told: object = None  # the last that was shown
    stalls: frozenset[str] = frozenset()  # the places that have had their line
    resumed_at: float = 0.0  # from a debugger's prompt


class Stillness(NamedTuple):
    """The watch for a standstill."""

    looked_at: float = 0.0
    scanned_at: float = 0.0
    measured_at: float = 0.0
    moved_at: float = 0.0  # as in Pace
    uses: Mapping[int, tuple[float, Use]] = {}  # by pid, each with its time
    working: tuple[int, ...] = ()  # a pid that was, and spares us a scan while it still is
    since: float | None = None
    pictures: int = 0  # since then
    told: frozenset[object] = frozenset()  # places


class Pacing(NamedTuple):
    """The watch for slow ranks."""

    has_news: bool = False
    own: tuple[Load, ...] = ()
    judged: tuple[tuple[Load, ...], ...] = ()


class Rest(NamedTuple):
    """What is still there when this node's ranks have ended."""

    since: float
    listed_at: float
    processes: tuple[Leftover, ...] | None = None  # None: not yet known
    noticed: bool = False


class State(NamedTuple):
    rules: Rules
    started: float
    frozen: float = 0.0
    restarts: int = 0
    phase: Phase = "preparing"

    placed_at: float = 0.0
    node: int = 0
    first_rank: int | None = None
    size: int = 0  # the ranks of all nodes
    speaker: int | None = None  # an earlier node that writes to the same log
    children: tuple[Child, ...] = ()  # those launched so far
    ranks: tuple[RankState, ...] = ()  # by local rank
    imports: Mapping[str, float] = {}  # the seconds of the script's slow ones

    joining_since: float | None = None  # a failure stops the peers only while the caller joins
    grace_period: float | None = None
    failed_at: float | None = None
    stop: Stop | None = None
    causes: tuple[Cause, ...] = ()  # with monotonic times
    interrupt: tuple[str, float] | None = None  # the source and time of the first Ctrl-C
    debugger_interrupt: tuple[str, float] | None = None
    impatient: bool = False
    is_cancelled: bool = False  # a signal that always stops a job has reached the launcher
    noticed: bool = False
    passing: tuple[tuple[int, float], ...] = ()
    passed: frozenset[int] = frozenset()  # that the launcher has had, and passed on
    from_terminal: frozenset[int] = frozenset()  # signals that the launcher's whole group has had
    has_killed_all: bool = False
    level: Level = Level()  # what the ranks were last told
    rest: Rest | None = None
    closing_since: float | None = None
    inspection: Inspection | None = None
    picture: SharedPicture = SharedPicture()
    watch: HangWatch = HangWatch()
    stillness: Stillness = Stillness()
    pacing: Pacing = Pacing()
    stragglers: tuple[Straggler, ...] = ()  # all that have been found
    round: AbortRound = AbortRound()

    steps: int | None = None
    last_step: int | None = None

    others: Mapping[int, NodeView] = {}
    lost: Mapping[int, Cause] = {}
    shared: NodeView = NodeView()  # what the others were last told

    worlds: Mapping[int, "State"] = {}  # numbered from 1
    worlds_made: int = 0
    looked_for_unwatched_at: float = 0.0
    has_told_unwatched: bool = False
    key: str = ""  # of a world: its rendezvous, unless that is the job's own
    generation: int = 0  # of those, so many have come before it
    is_tested: bool = False  # as in Knocked
    stops_ended: int = 0  # see worlds/outliving.py

    swept: Outcome | None = None  # this node's ranks and what they left, without the causes above
    swept_at: float = 0.0
    epoch: float = 0.0  # time.time() less time.monotonic()

    def with_rank(self, index: int, rank: RankState) -> "State":
        return self._replace(ranks=(*self.ranks[:index], rank, *self.ranks[index + 1 :]))

    def with_child(self, index: int, child: Child) -> "State":
        return self._replace(children=(*self.children[:index], child, *self.children[index + 1 :]))

    def with_world(self, number: int, world: "State") -> "State":
        return self._replace(worlds={**self.worlds, number: world})

    @property
    def live_worlds(self) -> dict[int, "State"]:
        return {n: world for n, world in self.worlds.items() if world.phase == "running"}

    @property
    def is_shown_by_worlds(self) -> bool:
        """Whether what we have launched are only wrappers, of which there is nothing to say."""
        return bool(self.live_worlds) and not any(rank.joined for rank in self.ranks)

    @property
    def is_bound_to_end(self) -> bool:
        """After a world's own stop its ranks may go on, or hang, for good."""
        return self.stop is not None and self.stop.binds

    @property
    def has_failed_first(self) -> bool:
        """Before any stop. A node whose last rank has failed begins none of its own."""
        return self.failed_at is not None and (not self.stop or self.failed_at <= self.stop.at)

    @property
    def is_whole(self) -> bool:
        """Whether every rank is known to us, or to another node that is stopping."""
        known = len(self.ranks) + sum(len(view.peers) for view in self.others.values())
        return not self.rules.is_world or known >= self.size or bool(self.lost)

    def number(self, index: int) -> int:
        """A local rank's number in the whole job."""
        seat = self.ranks[index].seat if self.rules.is_world else None
        return (self.first_rank or 0) + index if seat is None else seat

    def monotonic(self, now: float) -> float:
        return now + self.frozen

    @property
    def launching(self) -> bool:
        """Whether another rank is to be launched."""
        is_short = len(self.children) < self.rules.nprocs
        return is_short and self.phase == "running" and not self.stop

    @property
    def closing(self) -> bool:
        """Whether no rank of this node is doing the user's work any more."""
        return not self.launching and all(rank.teardown or not rank.alive for rank in self.ranks)
