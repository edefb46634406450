"""Writes to the terminal from a thread, so that a stalled reader never blocks a stop."""

import os
import select
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cache, partial

from .._system import own_lines
from .._system.pristine import time
from .._system.threads import background
from . import wording

BACKLOG = 8 << 20
STALLED_AFTER = 1.0
_TOGETHER = 0.05


class Writer:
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
        self._write_later(lambda: data, len(data), owner, ends_line)

    def _write_later(
        self, make: Callable[[], bytes], size: int, owner: object = None, ends_line: bool = True
    ) -> None:
        """Queue bytes, on a new line if someone else's is unfinished."""
        with self._changed:
            start = b"" if self.open_line in (None, owner) else b"\n"
            self.open_line = None if ends_line else owner
            self.submit(lambda: self._write_all(start + make()), size)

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
            with suppress(Exception):  # the reader is gone, or the caller's stream or logger fails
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


def _append(path: str, data: bytes) -> None:
    with open(path, "ab") as file:
        file.write(data)


class Console(Writer):
    """Our own messages."""

    def __init__(self) -> None:
        super().__init__(2)
        self.is_shared = False  # ranks write there too
        self.host = ""  # if there are several
        self.log: str | None = None  # a file that gets every message too
        self._said_at = float("-inf")
        self._is_muted = False

    @contextmanager
    def muted(self, is_muted: bool) -> Iterator[None]:
        """For what another node says in the same place. Our own log still gets it."""
        self._is_muted = is_muted
        try:
            yield
        finally:
            self._is_muted = False

    def say(self, text: str, alarm: bool = False) -> None:
        self.say_later(lambda: text, alarm)

    def say_later(self, make: Callable[[], str], alarm: bool = False) -> None:
        """The text is made on the writing thread, so making it may block."""
        stream = sys.stderr
        red = alarm and stream is sys.__stderr__ and os.isatty(2) and not os.environ.get("NO_COLOR")

        text, stamp = cache(make), own_lines.stamp(self.host)

        def data(form: str) -> bytes:
            head, newline, rest = f"nccl_spawn: {wording.inert(text())}".partition("\n")
            return f"{form.replace('{}', head, 1)}{newline}{rest}\n".encode(
                errors="backslashreplace"
            )

        stamped = partial(data, "{}" + stamp)
        shown = partial(data, "\x1b[1;31m{}\x1b[0m" if red else "{}") if os.isatty(2) else stamped
        if log := self.log:
            self.submit(lambda: _append(log, stamped()))
        if self._is_muted:
            return
        if stream is sys.__stderr__ or stream is None:
            # Not through the stream: a stalled write keeps its lock.
            is_broken = self.open_line is not None  # by that call
            self._write_later(shown if is_broken else lambda: self._on_its_own_line(shown()), 0)
        else:  # a notebook, or a test's capture
            self.submit(lambda: (stream.write(data("{}").decode()), stream.flush()))

    def _on_its_own_line(self, data: bytes) -> bytes:
        """Where we cannot see the line's end, that takes an empty one. Not between our own."""
        before, self._said_at = self._said_at, time.monotonic()
        is_needless = self._said_at < before + _TOGETHER and not os.path.isfile("/dev/stderr")
        return data if is_needless or not self.is_shared else own_lines.line_break(self.fd) + data
