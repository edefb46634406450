"""Writes to the terminal from a thread, so that a stalled reader never blocks a stop."""

import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from .._system.signals import background

BACKLOG = 8 << 20
STALLED_AFTER = 1.0


class Outlet:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.open_line: object = None  # whose unfinished line the cursor is in
        self._queue: deque[tuple[Callable[[], object], int]] = deque()
        self._size = 0
        self._writes = 0
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None

    @property
    def full(self) -> bool:
        return self._size > BACKLOG

    def write(self, data: bytes, owner: object = None, ends_line: bool = True) -> None:
        """Queue bytes, on a new line if someone else's is unfinished."""
        with self._changed:
            if self.open_line not in (None, owner):
                data = b"\n" + data
            self.open_line = None if ends_line else owner
            self.submit(partial(self._write_all, data), len(data))

    def submit(self, work: Callable[[], object], size: int = 0) -> None:
        with self._changed:
            self._queue.append((work, size))
            self._size += size
            if self._thread is None:
                try:
                    self._thread = background("output", self._drain)
                except RuntimeError:  # out of threads, or the interpreter is exiting
                    self._drain()

    def _drain(self) -> None:
        while True:
            with self._changed:
                if not self._queue:
                    self._thread = None
                    self._changed.notify_all()
                    return
                work, size = self._queue.popleft()
            with suppress(OSError, ValueError):  # the reader is gone
                work()
            with self._changed:
                self._size -= size

    def _write_all(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            try:
                rest = rest[os.write(self.fd, rest[: select.PIPE_BUF]) :]
                self._writes += 1
            except BlockingIOError:
                select.select([], [self.fd], [])

    def flush(self, give_up: Callable[[], bool] = lambda: True) -> None:
        """Wait until all is written, or until the reader has stalled and `give_up` agrees."""
        while thread := self._thread:
            before = self._writes
            thread.join(STALLED_AFTER)
            if thread.is_alive() and self._writes == before and give_up():
                return


class Console(Outlet):
    """Our own messages."""

    def __init__(self) -> None:
        super().__init__(2)

    def say(self, text: str, alarm: bool = False) -> None:
        stream = sys.stderr
        head, newline, rest = f"nccl_spawn: {text}".partition("\n")
        if alarm and stream is sys.__stderr__ and os.isatty(2) and not os.environ.get("NO_COLOR"):
            head = f"\x1b[1;31m{head}\x1b[0m"
        data = f"{head}{newline}{rest}\n".encode(errors="backslashreplace")
        if stream is sys.__stderr__ or stream is None:
            self.write(data)  # not through the stream, whose lock a stalled write would keep
        else:  # a notebook, or a test's capture
            self.submit(lambda: (stream.write(data.decode()), stream.flush()))
