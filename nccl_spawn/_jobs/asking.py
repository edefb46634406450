"""The visitor's side of a job's socket. No answer is awaited for longer than the caller says."""

import json
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from .._protocol import visits

_LONGEST_ANSWER = 64 << 20
_FORMS: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(["state", "command", "log_folder"], str),
    **dict.fromkeys(
        ["idle", "operations_per_second", "age"], lambda n: round(float(n) * 100) / 100
    ),
    **dict.fromkeys(["nprocs", "restarts", "first_rank"], int),
    "is_command": bool,
    "pids": lambda pids: tuple(pid and abs(int(pid)) % 2**31 for pid in pids),
}


class Visit:
    def __init__(self, address: bytes, pid: int, uid: int, word: bytes) -> None:
        """Raises OSError unless that process of that user is at the other end."""
        self._socket = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
        self._data = bytearray()
        self.is_over = False
        try:
            self._socket.connect(address)
            if visits.other_end(self._socket) != (pid, uid):
                raise PermissionError("another process has taken its name")
            self._socket.send(word, socket.MSG_NOSIGNAL)
        except OSError:
            self._socket.close()
            raise

    def answer(self, deadline: float) -> dict[str, Any] | None:
        poll = select.poll()
        poll.register(self._socket, select.POLLIN)
        while not self.is_over and poll.poll(1000 * max(0, deadline - time.monotonic())):
            more = b""
            with suppress(OSError):
                more = self._socket.recv(1 << 20)
            self._data += more
            self.is_over = not more or len(self._data) > _LONGEST_ANSWER
        with suppress(ValueError, RecursionError):
            if isinstance(found := json.loads(self._data), dict):
                return found
        return None

    def __enter__(self) -> "Visit":
        return self

    def __exit__(self, *_: object) -> None:
        self._socket.close()


class Summary(NamedTuple):
    """What a job says of itself. The defaults stand for one that says nothing."""

    state: str = "not answering"
    idle: float | None = None
    operations_per_second: float | None = None
    age: float | None = None
    nprocs: int | None = None
    restarts: int | None = None
    command: str | None = None
    log_folder: str | None = None
    is_command: bool = False
    first_rank: int = 0
    pids: tuple[int | None, ...] = ()  # by local rank. None: it has ended

    @staticmethod
    def of(answer: dict[str, Any] | None) -> "Summary | None":
        """None unless it has the right form: root lists what any user's process says."""

        if not answer or not isinstance(answer.get("state"), str):
            return None
        try:
            given = {name: answer[name] for name in _FORMS if answer.get(name) is not None}
            return Summary(**{name: _FORMS[name](value) for name, value in given.items()})
        except (TypeError, ValueError, OverflowError):
            return None

    @property
    def live_ranks(self) -> dict[int, int]:
        """Their pids, by their number in the whole job."""
        return {rank: pid for rank, pid in enumerate(self.pids, self.first_rank) if pid}
