"""What a rank and its supervisor say to each other."""

from typing import Literal, NamedTuple

from .._system.process import Process
from .._system.tree import Marker
from .groups import Counts, Groups
from .records import record
from .sightings import Handled, Sighting

CURRENT_TEST = "PYTEST_CURRENT_TEST"
IN_LOADER = " (loader)"  # ends a place in a Tally
PULSE_EVERY = 5.0  # seconds, while a rank's operations go on


class Frame(NamedTuple):
    file: str
    line: int
    function: str


@record
class Failure(NamedTuple):
    at: float  # time.monotonic(), which all processes of a machine share
    exit_code: int
    summary: str
    traceback: str = ""  # for sys.exit(), that of the error that was being handled, if any
    communication: bool = False  # most likely the echo of a peer's failure
    pickled: bytes | None = None
    exited: bool = False  # by sys.exit(), with an error behind it
    frames: tuple[Frame, ...] = ()  # of that error
    where: str = ""  # the script's own innermost line


# From the supervisor.


@record
class Spec(NamedTuple):
    """What a rank must know before any of the user's code runs."""

    local_rank: int
    rank: int
    marker: Marker
    supervisor: Process
    command: tuple[str, ...]
    shutdown_timeout: float
    abort_after: float
    environment: dict[str, str]
    loopback_port: int | None = None  # a store on this port is for this machine only
    keep_store: bool = False  # a store's host stays until its peers are done
    hang_timeout: float | None = None
    extra_stops: frozenset[int] = frozenset()
    signals_groups: bool = False  # a stop's signal goes to the whole process group
    scratch_folder: str = ""
    is_whole: bool = True  # as in Whole
    host: str = ""  # if there are several
    times_imports: bool = False


class RankFds(NamedTuple):
    """The descriptors that a rank is started with."""

    channel: int
    # The supervisor's end, only to be held. With the supervisor dead, Python could otherwise not
    # write a signal's wake-up to the channel, and would print an error for each.
    channel_peer: int
    tether: int  # a pipe that hangs up when the job is over, or its supervisor calls exec
    step_counter: int
    dump: int  # faulthandler's file


@record
class Watch(NamedTuple):
    """A stop has begun: report progress from now on."""


@record
class Outlived(NamedTuple):
    """A SIGINT that the rank has taken is past: it must act on the next signal too."""

    copies_until: float  # monotonic. One that has come later than this is that next signal
    ends_the_stop: bool = False


@record
class Why(NamedTuple):
    """The reason for an abort or a cut."""

    reason: Literal[
        "stranded", "deadlocked", "grace", "signal", "asked", "failed", "lost", "orphaned"
    ]
    rank: int | None = None  # the one that had to be freed


@record
class Announce(NamedTuple):
    """NCCL is about to be aborted in the whole job. The answer is Marked."""


@record
class Abort(NamedTuple):
    """Abort every NCCL communicator."""

    why: Why


@record
class Cut(NamedTuple):
    """Shut down the connections of these Gloo groups."""

    groups: Groups
    why: Why
    the_rest: bool = False  # and whatever else may block it: stores, and groups that it cannot list


@record
class Late(NamedTuple):
    """The grace is nearly over: raise what is due, even inside a handler that destroyed a group."""


@record
class Level(NamedTuple):
    """What the Positions of all ranks show."""

    are_apart: bool = False  # by one update
    shifted: Groups = frozenset()  # those whose next collectives do not belong together
    is_known: bool = False  # each rank has given one, or is gone
    is_final: bool = False


@record
class Whole(NamedTuple):
    """Every rank of its world reports to us, so an abort can be announced to all."""


@record
class Seated(NamedTuple):
    """The answer to a Knock. With it come RankFds, or for a rank that moves a step counter."""

    spec: Spec | None  # None: its group is its own affair


@record
class Release(NamedTuple):
    """The answer to Holding."""


@record
class Inspect(NamedTuple):
    """Asks for a Stack."""


@record
class Look(NamedTuple):
    """Every rank of the node is blocked or done. The answer is Seen."""


# From a rank.


@record
class Knock(NamedTuple):
    """A process that we did not launch is about to make a default group."""

    child: int  # the launched one, below which it runs
    seat: int
    size: int
    rendezvous: str  # the same for all of that group
    is_given: bool = False  # it goes by the variables with which it was started
    test: str = ""  # that of pytest's, in which it was started


@record
class AsksForStore(NamedTuple):
    """It is about to open the store at the job's port. The answer: whether we host that."""

    as_host: bool


@record
class Heard(NamedTuple):
    """A signal arrived. Python's C-level handler writes this, so it needs no GIL."""

    signum: int


@record
class Audible(NamedTuple):
    """Whether Heard is sent. It is not while the script has the wake-up descriptor."""

    active: bool


@record
class Handlers(NamedTuple):
    """The stop signals that the user's code handles or ignores."""

    signums: frozenset[int]


@record
class Taken(NamedTuple):
    """The main thread has run a handler."""

    signum: int
    ours: bool
    at: float = 0.0


@record
class Raised(NamedTuple):
    """Our handler has raised on the main thread."""

    at: float = 0.0


@record
class Caught(NamedTuple):
    """The script has handled our KeyboardInterrupt to the end, and goes on."""

    has_trained_on: bool = False  # an optimizer has made an update since


@record
class Updates(NamedTuple):
    """An optimizer's last two: after how many collectives each came, and its number since then."""

    before: tuple[int, int] = (0, 0)
    last: tuple[int, int] = (0, 0)
    changes: int = 0  # of its weights since then, as by a compiled step


@record
class Position(NamedTuple):
    """How far a rank had got when the stop interrupted its script."""

    updates: frozenset[Updates]
    counts: Counts  # of collectives
    is_final: bool = True  # else it is blocked, and has yet to be interrupted


@record
class Importing(NamedTuple):
    """A library's import has taken at least so long."""

    module: str
    seconds: float


@record
class Cooperates(NamedTuple):
    """The rank calls should_stop()."""


@record
class Debugging(NamedTuple):
    """The supervisor answers with the same."""

    active: bool


@record
class Progress(NamedTuple):
    """Sent ten times a second in a stop, and while the rank's destroy waits for its GPU."""

    sighting: Sighting | None = None  # it lists a wait for Gloo only while no data moves
    where: str = ""
    blocked: float | None = None  # seconds for which the main thread has been in one wait or call
    in_a_wait: bool = False  # that is torch.distributed's
    busy: bool = False  # work is queued on a GPU
    saving: bool = False  # a save or an optimizer's update is under way
    threads_blocked: float | None = None  # the least, of the threads whose waits are listed
    # Its other threads: none can reach a group, one perhaps can, or one has already used a group.
    threads: Literal["idle", "busy", "in groups"] = "idle"
    position: Position | None = None  # while it waits for its peers


@record
class Joined(NamedTuple):
    """The rank has made a default group."""


@record
class Left(NamedTuple):
    """The rank is ending all its groups."""

    sighting: Sighting
    at: float  # time.monotonic()


@record
class Pulse(NamedTuple):
    """Sent when a wait begins, and when it ends.

    With a hang timeout it is also sent every PULSE_EVERY while operations begin and end.
    """

    idle: float | None = None  # seconds since the last did. None: under half the hang timeout
    wait_number: int = 0  # numbers the waits of the main thread, from 1. 0: it is not blocked
    blocked: float = 0.0  # seconds
    where: str = ""
    asked: Sighting | None = None  # of NCCL, by then. It has only the counts


@record
class Tally(NamedTuple):
    """How the main thread has spent the last ten seconds."""

    window: int  # numbers those
    samples: int
    seconds: float
    waited: float  # for its peers
    long_waits: tuple[float, ...]  # of that, the single waits of a second or more
    places: dict[str, float]  # the rest, at its busiest lines
    groups: Groups  # in which it has made collectives
    has_messages: bool


@record
class Seen(NamedTuple):
    """Two equal ones in a row show that nothing in the rank has moved between them."""

    sighting: Sighting | None = None  # None: it moves, or may yet
    wait_number: int = 0
    signs: tuple[int | None, ...] = ()  # of work inside Gloo
    handled: Handled | None = None


@record
class Unwinding(NamedTuple):
    """The exception in flight in destroy, or None: the rank has recovered, also from an abort."""

    failure: Failure | None


@record
class Ended(NamedTuple):
    """The function or script is over. Threads and atexit handlers may still be working."""

    failure: Failure | None = None
    interrupted: bool = False
    result: bytes | None = None
    resumed_at: str | None = None  # it swallowed our exception, and was back at its work there
    handled: Handled | None = None  # the stop has freed it from a wait in that error's clean-up


@record
class Teardown(NamedTuple):
    active: bool
    final: bool = False


@record
class WantsAbort(NamedTuple):
    """It is ending its groups, and has waited long enough for their work. Or torch is."""

    reason: Literal["asked", "failed"] = "asked"


@record
class Marked(NamedTuple):
    round: int
    spoiled: bool  # it has NCCL work that the abort may leave with wrong values


@record
class Aborted(NamedTuple):
    """NCCL's abort calls have returned."""


@record
class Holding(NamedTuple):
    """The rank is ready to exit, but its peers may still need it."""

    nccl: bool
    store: bool


@record
class Thread(NamedTuple):
    name: str
    frames: tuple[Frame, ...]
    is_daemon: bool = True
    may_act: bool = False  # it may yet make an operation
    shares_a_group: bool = False  # it makes collectives in one that the main thread uses too


@record
class Stack(NamedTuple):
    frames: tuple[Frame, ...]  # of the main thread, outermost first
    sighting: Sighting | None = None
    handled: Handled | None = None
    call: str = ""  # that in which the main thread is blocked
    threads: tuple[Thread, ...] = ()  # the others
    timeout: float | None = None  # that will soon end its wait
    lock: tuple[str, bool] | None = None  # the file for which it waits; and if that can be stale
    is_transferring: bool = False  # over TCP


@record
class Found(NamedTuple):
    """Where a stop or its signal has found the main thread."""

    frames: tuple[Frame, ...]
    is_waiting: bool = False  # for its peers


@record
class Disconnected(NamedTuple):
    """Stands for the end of the channel: the rank is exiting, closed it or called exec."""


@record
class Ready(NamedTuple):
    main_thread: int


@record
class Script(NamedTuple):
    argv: list[str]
    as_module: bool
