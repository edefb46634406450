"""What a rank has asked of its peers, and which of that its main thread waits for."""

from collections.abc import Mapping
from typing import Literal, NamedTuple

from .groups import Counts, GroupKey, Groups

SEND, RECV, BARRIER, INIT = "send", "recv", "barrier", "init_process_group"
NEW_GROUP = "new_group"
NATIVE = ""  # a collective that native code has made, as DDP's in backward
UNKNOWN_SIZE = -1


class Operation(NamedTuple):
    """Peers are given by seat: their number in the default group."""

    group: GroupKey
    name: str
    number: int  # among the group's collectives, or the messages of one route; from 1
    size: int = UNKNOWN_SIZE  # bytes, where the ranks must agree on that
    peer: int | None = None  # the other end, or the root. None in a receive: any rank
    tag: int = 0
    # Whom it needs in order to end. NCCL may buffer what a rank only sends.
    needs: Literal["all", "peer", "nobody"] = "all"
    where: str = ""
    role: str = ""  # if it is DDP's or FSDP's: what for

    @property
    def is_message(self) -> bool:
        return self.name in (SEND, RECV)


Route = tuple[GroupKey, str, int | None]  # SEND or RECV, and the peer


class Entrance(NamedTuple):
    """What a rank has given to init_process_group."""

    seat: int
    size: int
    place: str  # such as "port 29500"


class Origin(NamedTuple):
    """A line from which a rank has made collectives in one group."""

    name: str
    places: tuple[str, ...]  # that line, and then its callers
    first: int  # the number of the first
    calls: int


class History(NamedTuple):
    """Of one rank in one group."""

    origins: tuple[Origin, ...]
    recent: str  # a letter for each collective, or a space
    last: int  # the number of the last of those

    @staticmethod
    def letter(index: int) -> str:
        return chr(ord("!") + index)

    @property
    def start(self) -> int:
        return self.last - len(self.recent) + 1

    def origin_of(self, number: int) -> Origin | None:
        index = ord(self.recent[number - self.start]) - ord("!")
        return self.origins[index] if index >= 0 else None


class Sighting(NamedTuple):
    """Whatever is counted here but not listed is taken to have started."""

    seat: int | None = None  # None: it has no group
    counts: Counts = {}  # noqa: RUF012  # of collectives alone
    messages: Mapping[Route, int] = {}
    native: tuple[tuple[GroupKey, int, int], ...] = ()  # after which number, and up to which
    operations: tuple[Operation, ...] = ()  # those that may not have ended, oldest first
    # One for each stream of the GPU: i starts operations[i], and ~i waits for it to end.
    streams: tuple[tuple[int, ...], ...] = ()
    behind: tuple[int, ...] = ()  # the operations that hold up the main thread, if it is blocked
    blocked: bool = False
    where: str = ""
    members: Mapping[GroupKey, tuple[int, ...]] = {}  # the seats of those operations' small groups
    threads: tuple[tuple[int, ...], ...] = ()  # as `behind`, for each other thread that waits
    entrance: Entrance | None = None
    history: Mapping[GroupKey, History] = {}  # only for words

    @property
    def awaited_groups(self) -> Groups:
        waits = (self.behind, *self.threads)
        return frozenset(self.operations[index].group for wait in waits for index in wait)


class Handled(NamedTuple):
    """The exception that a stuck main thread is handling."""

    summary: str
    traceback: str
