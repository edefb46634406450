"""What the threads of one rank share."""

from __future__ import annotations

import os
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType
from typing import TYPE_CHECKING, Literal

from .._system import own_lines
from .._system.pristine import thread, time
from .._system.threads import Flag

if TYPE_CHECKING:  # so that this file imports on every system
    from .._protocol.messages import Spec
    from .connection import Connection
    from .stop.marking import MarkReader
    from .stop.pending import PendingException

TICK = 0.1  # of the watchdog, in a stop
# The command line; multiprocessing, which ends a forked process with os._exit; or somebody else.
Origin = Literal["script", "spawn", "fork", "attached"]


class CurrentRank:
    def __init__(
        self,
        spec: Spec,
        connection: Connection,
        pending: PendingException,
        marks: MarkReader,
        origin: Origin,
    ) -> None:
        from .._protocol.messages import Level

        self.spec, self.connection, self.pending = spec, connection, pending
        self.send = connection.channel.send
        self.marks, self.origin = marks, origin
        self.main_thread = thread.get_ident()
        self.exits_as_script = origin in ("script", "attached")  # else in multiprocessing's order

        self.has_reply = True  # the watchdog has had the answer for send_and_wait
        self.stopping = False
        self.answered = True  # the main thread has run the handler of the last nudge
        self.nudge: Callable[[], None] = lambda: None  # has that thread deliver what is pending
        self.level = Level()
        self.cooperates = False
        self.is_cut_short = False  # should_stop() has been true
        self.debugging = False

        self.ended = False
        self.exit_code: int | None = None  # if the end was reported before the clean-up
        self.has_lost_contact = False  # by the error that ended it
        self.awaits_saves = False
        self.destroying = False
        self.draining_since: float | None = None  # its destroy waits for the GPU
        self.has_used_nccl = False
        self.reported: BaseException | None = None  # the one that the supervisor will print
        self.hosts_store = False
        self.leaves_children = False  # whom the kernel signals at its death
        self.released = Flag()
        self.end_watchdog: Callable[[], None] = lambda: None
        # Held by the watchdog while it calls torch, and by the main thread for good at exit:
        # a thread that comes back from torch during interpreter shutdown aborts the process.
        self.torch_lock = thread.allocate_lock()

    @property
    def would_be_dead(self) -> bool:
        """Whether it has had a signal that under torch's launchers would have ended it at once."""
        is_fatal = self.pending.signum not in (None, signal.SIGINT)
        return is_fatal and not self.cooperates and self.pending.handled_by_user is None

    def tell_place(self, top: FrameType | None, is_waiting: bool = False) -> None:
        """Before the script can react to a stop. The supervisor keeps the first that it hears."""
        from .._protocol import frames, messages

        self.send(messages.Found(frames.stack_of(top), is_waiting), wait=False)

    def send_and_wait(self, message: object, seconds: float) -> None:
        self.has_reply = False
        deadline, channel = time.monotonic() + seconds, self.connection.channel
        if self.send(message):
            while not (self.has_reply or channel.ended) and time.monotonic() < deadline:
                time.sleep(0.001)

    def is_in_a_stop(self) -> bool:
        """The script can learn of it before the watchdog, by a signal or a peer's error."""
        from .failures import is_communication

        if self.stopping or self.pending.has_had_signal or self.connection.has_stop_begun():
            return True
        return is_communication(sys.exc_info()[1])


rank: CurrentRank | None = None


def warn(text: str) -> None:
    who = f"rank {rank.spec.rank}: " if rank else ""
    with suppress(OSError):
        stamp = "" if os.isatty(2) else own_lines.stamp(rank.spec.host if rank else "")
        os.write(2, own_lines.line_break(2) + f"nccl_spawn: {who}{text}{stamp}\n".encode())


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
