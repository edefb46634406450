"""The socket at which a job answers `nccl-jobs`. Nothing here ever waits for a visitor."""

import itertools
import math
import os
import socket
from _socket import socket as plain_socket  # `socket.socket` may be a library's
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any, Protocol

from .._policy import condition
from .._policy import events as e
from .._policy.actions import Show
from .._policy.outcome import Outcome
from .._policy.state import State
from .._protocol import visits
from .._protocol.paces import Pace
from .._report import answers
from .._system.guardian import Label
from .._system.pristine import time
from .._system.process import Process
from .._system.threads import unlisted
from .loop import Loop

_MOST_VISITORS = 16  # of each kind. They use the caller's descriptors
_SEND_WAIT = 5.0
_numbers = itertools.count(1)


class Visited(Protocol):
    state: State

    def paces(self, world: int | None) -> Sequence[Pace]: ...


class JobsSocket:
    def __init__(self, loop: Loop, job: Visited) -> None:
        self._loop, self._job = loop, job
        self._id = visits.JobId(Process.of(os.getpid()), next(_numbers))
        self._listener: Any = None
        self._unheard: list[Any] = []
        self._viewing: list[Any] = []  # for a picture
        self._stopping: list[Any] = []  # for the end
        self._served: list[Any] = []  # each by a thread
        self.facts = answers.Facts()

    @property
    def label(self) -> Label:
        state, rules = self._job.state, self._job.state.rules
        grace = math.ceil(min(rules.settings.shutdown_timeout, 1e9))
        counts = rules.nprocs, state.restarts, len(state.others)
        return Label(self._id.number, grace, self.facts.is_command, *counts)

    def open(self, facts: answers.Facts) -> None:
        self.facts = facts
        with suppress(OSError):  # the job runs all the same
            listener = plain_socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
            try:
                listener.bind(self._id.new_address())
                listener.listen(socket.SOMAXCONN)  # a paused launcher's visitors queue up here
            except OSError:
                listener.close()
                raise
            self._listener = listener
            self._loop.watch(listener.fileno(), self._admit)

    def close(self, outcome: Outcome) -> None:
        self._shut()
        while self._unheard:
            self._dismiss(self._unheard.pop())
        self.show(None, self._job.state)
        while self._stopping:
            self._answer(self._stopping.pop(), answers.ending(outcome))

    def show(self, action: Show | None, state: State) -> None:
        """None: the ranks have gone, and no picture will come."""
        visitors, self._viewing = self._viewing, []
        for visitor in visitors:
            job = self._summary()
            self._send_later(visitor, partial(answers.with_picture, job, action, state))

    def _shut(self) -> None:
        listener, self._listener = self._listener, None
        if listener:
            self._dismiss(listener)

    def _admit(self) -> Iterable[e.Event]:
        try:
            fd, _ = self._listener._accept()
        except (BlockingIOError, ConnectionError):
            return ()
        except OSError:  # out of descriptors. It would stay readable, and the loop would spin
            self._shut()
            return ()
        visitor: Any = plain_socket(fileno=fd)
        visitor.setblocking(False)
        if not _is_allowed(visitor):
            _hang_up(visitor)
            return ()
        self._seat(visitor, self._unheard)
        self._loop.watch(fd, partial(self._hear, visitor))
        return self._hear(visitor)

    def _seat(self, visitor: Any, among: list[Any]) -> None:
        among.append(visitor)
        if len(among) > _MOST_VISITORS:
            self._dismiss(among.pop(0))

    def _hear(self, visitor: Any) -> Iterable[e.Event]:
        if visitor not in self._unheard:  # it was dismissed earlier in this turn
            return ()
        try:
            word = visitor.recv(16)
        except BlockingIOError:
            return ()
        except OSError:
            word = b""
        self._unheard.remove(visitor)
        self._loop.unwatch(visitor.fileno())
        world, state = condition.foremost(self._job.state)
        if word in (visits.STOP, visits.KILL):
            self._seat(visitor, self._stopping)
            return [e.StopAsked(at_once=word == visits.KILL)]
        if word in (visits.SHOW, visits.GLANCE) and state.ranks and not state.launching:
            self._seat(visitor, self._viewing)
            wanted = condition.picture_for(self._condition())
            asked = e.PictureAsked(wanted if word == visits.SHOW else "glance")
            return [asked if world is None else e.InWorld(world, asked)]
        is_known = word in (visits.STATE, visits.SHOW, visits.GLANCE)
        self._answer(visitor, self._summary() if is_known else None)
        return ()

    def _condition(self) -> condition.Condition:
        world, state = condition.foremost(self._job.state)
        return condition.of(state, self._job.paces(world), time.monotonic())

    def _summary(self) -> dict[str, object]:
        _, state = condition.foremost(self._job.state)
        return answers.summary(self.facts, state, self._condition(), time.monotonic())

    def _answer(self, visitor: Any, answer: dict[str, object] | None) -> None:
        """It fits in the socket's buffer."""
        with suppress(OSError):
            visitor.send(answers.encode(answer) if answer else b"", socket.MSG_NOSIGNAL)
        _hang_up(visitor)

    def _send_later(self, visitor: Any, make: Callable[[], dict[str, object]]) -> None:
        """A picture can be large, and it quotes source files, whose disk may be what hangs."""

        def send() -> None:
            with suppress(Exception):
                visitor.settimeout(_SEND_WAIT)
                visitor.sendall(answers.encode(make()), socket.MSG_NOSIGNAL)
            _hang_up(visitor)

        self._served = [done for done in self._served if not done.is_set]
        with suppress(RuntimeError):  # out of threads
            if len(self._served) < _MOST_VISITORS:
                self._served.append(unlisted(send))
                return
        _hang_up(visitor)

    def _dismiss(self, connection: Any) -> None:
        self._loop.unwatch(connection.fileno())
        _hang_up(connection)


def _is_allowed(visitor: Any) -> bool:
    with suppress(OSError):
        pid, uid = visits.other_end(visitor)
        return uid in (0, os.geteuid()) and pid != os.getpid()  # gVisor gives us our own
    return False


def _hang_up(connection: Any) -> None:
    """Closing alone would not do: a child that the caller has forked holds a copy."""
    with suppress(OSError):
        connection.shutdown(socket.SHUT_RDWR)
    with suppress(OSError):
        connection.close()
