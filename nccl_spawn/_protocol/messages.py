"""What a rank and its supervisor say to each other."""

from typing import NamedTuple

from .._system.process import Process
from .._system.tree import Marker

# How many operations a rank has entered in each group, by "backend:name:digest of its ranks".
Counts = dict[str, int]


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class Failure(NamedTuple):
    at: float  # time.monotonic(), which all processes of a machine share
    exit_code: int
    summary: str
    traceback: str = ""  # empty for sys.exit()
    communication: bool = False  # most likely the echo of a peer's failure
    pickled: bytes | None = None


# From the supervisor.


class Spec(NamedTuple):
    """What a rank must know before any of the user's code runs."""

    local_rank: int
    rank: int
    marker: Marker
    supervisor: Process
    command: str
    shutdown_timeout: float
    abort_after: float
    environment: dict[str, str]
    loopback_port: int | None = None  # a store on this port is for this machine only
    keep_store: bool = False  # a store's host stays until its peers are done


class Watch(NamedTuple):
    """A stop has begun: report progress from now on."""


class Abort(NamedTuple):
    gloo_only: bool = False


class Release(NamedTuple):
    """The answer to Holding."""


class Inspect(NamedTuple):
    """Asks for a Stack."""


# From a rank.


class Heard(NamedTuple):
    """A signal arrived. Python's C-level handler writes this, so it needs no GIL."""

    signum: int


class Handlers(NamedTuple):
    """The stop signals that the user's code handles or ignores."""

    signums: frozenset[int]


class Taken(NamedTuple):
    """The main thread has run a handler."""

    signum: int
    ours: bool
    at: float = 0.0


class Raised(NamedTuple):
    """Our handler has raised on the main thread."""

    at: float = 0.0


class Cooperates(NamedTuple):
    """The rank calls should_stop()."""


class Debugging(NamedTuple):
    active: bool


class Progress(NamedTuple):
    counts: Counts
    left: bool = False  # it ended its function or entered destroy
    interrupted: Counts | None = None  # the counts when our handler raised
    waiting: bool = False  # the main thread is in native code, or draining
    busy: bool = False  # work is queued on a GPU
    where: str = ""


class Unwinding(NamedTuple):
    """The exception in flight in destroy, or None once it has turned out to be handled."""

    failure: Failure | None


class Ended(NamedTuple):
    """The function or script is over. Threads and atexit handlers may still be working."""

    failure: Failure | None = None
    interrupted: bool = False
    result: bytes | None = None


class Teardown(NamedTuple):
    active: bool
    final: bool = False


class Aborted(NamedTuple):
    """The abort calls have returned."""


class Holding(NamedTuple):
    """The rank is ready to exit, but its peers may still need it."""

    nccl: bool
    store: bool


class Stack(NamedTuple):
    frames: tuple[Frame, ...]  # outermost first
    counts: Counts


class Ready(NamedTuple):
    main_thread: int


# Between the supervisor and the process that has imported the modules of --preload.


class Script(NamedTuple):
    argv: list[str]
    as_module: bool


class Forked(NamedTuple):
    pid: int = 0
    refusal: str = ""
