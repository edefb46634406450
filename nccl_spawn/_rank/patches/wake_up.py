"""Has Python write each signal's number to the supervisor, which needs no GIL.

There is one wake-up descriptor. The script is told that it is free, and has it while it wants it.
"""

import signal

from ..._protocol.messages import Audible
from .. import current
from ..current import CurrentRank

_set = signal.set_wakeup_fd


def install(rank: CurrentRank) -> None:
    previous = _set(rank.connection.fds.channel, warn_on_full_buffer=False)
    signal.set_wakeup_fd = _lend
    if previous != -1 and rank.origin == "attached":
        _lend(previous)


def uninstall() -> None:
    _set(-1)


def _lend(fd: int, /, *, warn_on_full_buffer: bool = True) -> int:
    previous, rank = _set(fd, warn_on_full_buffer=warn_on_full_buffer), current.rank
    if rank is None:
        return previous
    ours = rank.connection.fds.channel
    if fd == -1:
        _set(ours, warn_on_full_buffer=False)
    rank.send(Audible(fd == -1))
    return -1 if previous == ours else previous
