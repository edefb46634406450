"""A rank's part in a round of aborts: to know, before any abort, whether it has work at risk.

The watchdog looks at the GPU. Meanwhile the main thread is held in a signal handler, so that it
neither queues more work nor uses a value that it cannot trust.
"""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..._protocol.abort_mark import Mark
from ..._protocol.messages import Marked, Unwinding
from ..._system.pristine import thread, time
from .. import failures
from ..connection import Connection
from ..groups import communicators, gpu_work
from .pending import PendingException

DRAIN = 0.25  # GPU work that takes longer counts as outstanding
_HOLD = 1.0  # at each of a round's two steps. A peer that holds the GIL can make them last


class MarkReader:
    def __init__(
        self, connection: Connection, pending: PendingException, on_spoiled: Callable[[], None]
    ) -> None:
        self._connection, self._pending, self._on_spoiled = connection, pending, on_spoiled
        self._main_thread = thread.get_ident()
        self.begin_anew()

    def begin_anew(self) -> None:
        self.answered = self.carried_out = 0  # rounds
        self._counts: list[tuple[Any, int]] = []  # of each backend, when it was found idle
        self._claimed = self._spoiled_in = -1
        self._held = Mark(), 0.0  # for which mark, and until when

    def read(self) -> Mark:
        with suppress(OSError):
            if not self._connection.detached:
                return Mark.read(self._connection.fds.step_counter)
        return Mark()

    def answer(self, number: int) -> None:
        counts = [(each, communicators.count(each)) for each in communicators.live_nccl()]
        busy = bool(counts) and gpu_work.is_stuck(DRAIN)
        # Read last. Once aborts have begun, an idle GPU may be one that a neighbour has fed.
        is_late = bool(counts) and self.read().begun >= number
        self._counts, self.answered = counts, number
        if busy or is_late:
            self.spoil()
        else:
            self._connection.channel.send(Marked(number, spoiled=False), wait=False)

    def spoil(self) -> None:
        if self._claimed == self.answered:  # two threads can find out at once
            return
        self._claimed = self.answered
        self._pending.on_abort()
        communicators.aborted = communicators.spoiled = True
        self._spoiled_in, self._counts = self.answered, []
        self._on_spoiled()
        self._connection.channel.send(Marked(self.answered, spoiled=True), wait=False)

    def on_recovery(self) -> None:
        """With no stop, the script has made a new default group, and answers for its tensors."""
        if self.carried_out:
            self._connection.channel.send(Unwinding(None))
        communicators.spoiled, self._counts = False, []

    @property
    def is_spoiled(self) -> bool:
        """In the last round."""
        return self._spoiled_in == self.answered

    def look_for_later_work(self) -> None:
        # Sends and receives are not counted, but fail on an aborted communicator.
        has_failed = bool(self._counts) and failures.is_nccl_abort(sys.exc_info()[1])
        if has_failed or any(communicators.count(each) != count for each, count in self._counts):
            self.spoil()

    def catch_up(self) -> None:
        """Wait for the watchdog, if a round is under way. For the script's own threads."""
        mark = self.read()
        if not mark.announced:
            return
        if mark != self._held[0]:
            self._held = mark, time.monotonic() + _HOLD
        while not self._is_settled(mark) and time.monotonic() < self._held[1]:
            if self.carried_out >= mark.announced:
                self._free_graphs()
            time.sleep(0.005)
        if self.answered < mark.begun and communicators.live_nccl():
            self.answered = mark.begun
            self.spoil()
        if self.carried_out >= mark.announced:
            self._free_graphs()
        self.look_for_later_work()

    def _is_settled(self, mark: Mark) -> bool:
        if self.answered < mark.announced:
            return gpu_work.is_capturing() or not communicators.live_nccl()
        is_over = self.carried_out >= mark.announced and communicators.join_aborts(0)
        return is_over or self.is_spoiled or not self._counts

    def _free_graphs(self) -> None:
        if thread.get_ident() == self._main_thread and not communicators.live_nccl():
            gpu_work.free_graphs()
