"""One rank's process and descriptors. What it says and how it ends become events."""

import os
from collections.abc import Callable, Iterator
from typing import NamedTuple

from .._policy.events import Event, Exited, InWorld, Knocked, Said
from .._policy.state import Death
from .._protocol import messages as m
from .._protocol.channel import Channel
from .._report import deaths
from .._system import exit_status
from .._system.descriptors import anonymous_file
from .._system.pristine import time
from .._system.process import Process, ancestors
from .._system.tree import Tree
from .inspection import DumpFile
from .loop import Loop

_STATUS_WAIT = 2.0  # for the exit status of a process that is gone


class Exit(NamedTuple):
    code: int
    peak_memory: int | None = None


class Started(NamedTuple):
    pid: int
    poll: Callable[[], Exit | None]


class Surroundings(NamedTuple):
    """What the ranks of one attempt share."""

    loop: Loop
    tree: Tree
    step_counter: int
    tether: tuple[int, int]  # the ends to read and to write
    oom_kills: tuple[str, int] | None


def knocked(process: Process, knock: m.Knock) -> Knocked:
    now, above = process.stat(), tuple(each.pid for each in ancestors(process))
    is_tested = knock.test not in ("", os.environ.get(m.CURRENT_TEST))
    return Knocked(process.pid, knock, now.group if now else 0, above, is_tested)


class RankProcess:
    def __init__(
        self, index: int, surroundings: Surroundings, running: Process | None = None
    ) -> None:
        """`running`: a process that we did not launch."""
        self.index, self._around = index, surroundings
        self.world: int | None = None
        if running:
            self.process = running
        self._pidfd: int | None = None
        self._gone_at: float | None = None
        self._poll: Callable[[], Exit | None] = lambda: None
        self.needs_polling = False  # no descriptor will tell of its end
        self.dump = DumpFile(anonymous_file())
        try:
            self.channel, theirs = Channel.pair()
        except BaseException:
            self.dump.close()
            raise
        tether, counter = surroundings.tether[0], surroundings.step_counter
        self.fds = m.RankFds(theirs, self.channel.fd, tether, counter, self.dump.fd)

    def launch(self, start: Callable[[], Started]) -> None:
        try:
            pid, self._poll = start()
        finally:
            os.close(self.fds.channel)
        self.process = Process.of(pid)
        self._watch()

    def attach(self, hand_over: Callable[[], object]) -> None:
        try:
            hand_over()
        finally:
            os.close(self.fds.channel)
        self._watch()

    def _watch(self) -> None:
        self._pidfd = self.process.pidfd()
        self._around.loop.watch(self.channel.fd, self._read)
        self.needs_polling = self._pidfd is None
        if self._pidfd is not None:
            self._around.loop.watch(self._pidfd, self._on_gone)

    def leave_to_rank(self) -> None:
        """Call in a rank that was forked from its supervisor, and so has the supervisor's ends."""
        self.channel.detach()
        os.close(self._around.tether[1])

    def poll(self) -> Iterator[Event]:
        exit, now = self._poll(), time.monotonic()
        if self._gone_at is None and (exit or not self.process.stat()):
            self._gone_at = now
        if self._gone_at is None or not (exit or self.world or now >= self._gone_at + _STATUS_WAIT):
            return
        if self.world is None:
            self._around.tree.adopt_session(self.process.pid)
        elif (code := exit_status.of(self.process, self._pidfd)) is not None:
            exit = Exit(code)
        elif signum := self.dump.fatal_signal():
            exit = Exit(-signum)
        yield from self._read()
        death = Death(*exit) if exit else Death(None)
        if exit and exit.code < 0:
            notes = deaths.explain(-exit.code, exit.peak_memory, self._around.oom_kills)
            death = death._replace(crash=self.dump.crash(), notes=tuple(notes))
        self.close()
        yield self._addressed(Exited(self.index, death))

    def close(self) -> None:
        if self.dump.fd < 0:
            return
        self._around.loop.unwatch(self.channel.fd)
        self._around.loop.unwatch(self._pidfd)
        self.channel.close()
        self.dump.close()
        if self._pidfd is not None:
            os.close(self._pidfd)
        self.needs_polling, self._poll = False, lambda: None

    def _read(self) -> Iterator[Event]:
        for message in self.channel.receive():
            if isinstance(message, m.Ready):
                self.dump.main_thread = message.main_thread
            if isinstance(message, m.Knock):
                yield knocked(self.process, message)
            else:
                yield self._addressed(Said(self.index, message))
        if self.channel.ended:
            self._around.loop.unwatch(self.channel.fd)
            yield self._addressed(Said(self.index, m.Disconnected()))

    def _addressed(self, event: Event) -> Event:
        return event if self.world is None else InWorld(self.world, event)

    def _on_gone(self) -> tuple[()]:
        self._around.loop.unwatch(self._pidfd)
        self._gone_at, self.needs_polling = time.monotonic(), True
        return ()
