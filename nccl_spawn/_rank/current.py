"""What the threads of one rank share."""

from __future__ import annotations

import os
import sys
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # so that this file imports on every system
    from .._protocol.channel import Channel
    from .._protocol.messages import Counts, Failure, Spec
    from .._protocol.step_counter import Board


class Rank:
    def __init__(self, spec: Spec, channel: Channel, board: Board, forked: bool) -> None:
        self.spec = spec
        self.channel = channel
        self.board = board
        self.forked = forked  # by multiprocessing, which ends such a process with os._exit
        self.main_thread = threading.get_ident()
        self.wakeup_fd = os.dup(channel.fd)

        self.stopping = False
        self.orphaned = False
        self.signum: int | None = None  # the stop signal that our handler took
        self.interrupt_due = False
        self.exit_due = False  # NCCL was aborted, and the main thread has not been told
        self.shielded = True  # the main thread is in our code, where nothing is raised
        self.answered = True  # the main thread has run the handler of the last nudge
        self.raised: int | None = None  # id of the last exception that we raised
        self.interrupted: Counts | None = None
        self.cooperates = False
        self.debugging = False

        self.ended = False
        self.destroying = False
        self.draining = False
        self.last_counts: Counts = {}
        self.unwinding: tuple[int, Failure] | None = None  # by the exception's id
        self.reported: int | None = None  # id of the exception that the supervisor will print
        self.calls_excepthook = False
        self.hosts_store = False
        self.released = threading.Event()
        # Held by the watchdog while it calls torch, and by the main thread for good at exit:
        # a thread that comes back from torch during interpreter shutdown aborts the process.
        self.torch_lock = threading.Lock()

    def send(self, message: object) -> bool:
        return self.channel.send(message)


current: Rank | None = None


def warn(text: str) -> None:
    who = f"rank {current.spec.rank}: " if current else ""
    with suppress(OSError):
        os.write(2, f"nccl_spawn: {who}{text}\n".encode())


def flush_streams() -> None:
    for stream in (sys.stdout, sys.stderr):
        with suppress(AttributeError, OSError, ValueError):
            stream.flush()
