"""Carries each node's news to the others of one attempt, and posts theirs as events.

Node 0 is a hub that passes each line on. These are plain sockets and not the rendezvous store,
because a store cannot tell that a client has died, and its calls can block past their timeout.
"""

import selectors
import socket
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress

from .._policy.events import Event, Halt, NodeLost, NodeSaid
from .._policy.state import NodeView
from .._report import faults
from .._system.stopwatch import Stopwatch
from .._system.threads import background
from . import wire
from .gate import Gate

HEARTBEAT = 1.0
SILENCE = 15.0
_CLOSE_WAIT = 2.0


class _Link:
    def __init__(self, connection: socket.socket) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection = connection
        self.incoming, self.outgoing = bytearray(), bytearray()


class Links:
    def __init__(
        self,
        node: int,
        nodes: int,
        endpoint: socket.socket,
        token: bytes,
        post: Callable[[Event], None],
    ) -> None:
        """`endpoint` is the hub's listener, or another node's connection to it."""
        self._node, self._post = node, post
        self._outbox: deque[NodeView] = deque(maxlen=1)  # each view replaces the one before
        self._latest: dict[tuple[int, type], bytes] = {}  # for a node that connects later
        self._links: dict[int, _Link] = {}
        self._stopwatch = Stopwatch()
        self._heard_at = dict.fromkeys(range(1, nodes) if node == 0 else [0], 0.0)
        self._closing_until: float | None = None
        self._selector = selectors.DefaultSelector()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ, lambda: self._woken.recv(4096))
        self._gate = Gate(endpoint, token, self._selector, self._admit) if node == 0 else None
        if node != 0:
            self._admit(endpoint, 0)
        self._thread = background("links", self._run)

    def share(self, view: NodeView) -> None:
        self._outbox.append(view)
        self._wake()

    def close(self) -> None:
        """Send what is queued, and wait briefly for the other ends to close."""
        self._closing_until = time.monotonic() + _CLOSE_WAIT
        self._wake()
        self._thread.join()
        self._waker.close()

    def _wake(self) -> None:
        with suppress(OSError):  # the thread has been woken already, or has ended
            self._waker.send(b"x")

    def _run(self) -> None:
        try:
            self._serve()
        except Exception as error:
            self._post(Halt("internal", faults.describe(error)))
            for node in self._heard_at:
                self._post(NodeLost(node, time.time(), "can no longer be heard"))
        finally:
            for key in list(self._selector.get_map().values()):
                key.fileobj.close()  # type: ignore[union-attr]
            self._selector.close()

    def _serve(self) -> None:
        next_beat = 0.0
        while (until := self._closing_until) is None or (self._links and time.monotonic() < until):
            busy = until or any(link.outgoing for link in self._links.values())
            ready = self._selector.select(0.01 if busy else HEARTBEAT)
            self._stopwatch.lap(HEARTBEAT)
            for key, _ in ready:
                key.data()
            if self._gate:
                self._gate.drop_the_slow()
            now, closing = self._stopwatch.elapsed, self._closing_until is not None
            for node in [node for node, at in self._heard_at.items() if now - at > SILENCE]:
                self._lose(node, f"has been silent for {SILENCE:g} s")
            while self._outbox:
                self._pass_on(NodeSaid(self._node, self._outbox.popleft()))
            if now >= next_beat and not closing:
                next_beat = now + HEARTBEAT
                for link in self._links.values():
                    link.outgoing += b"\n"
            self._send(closing)

    def _send(self, closing: bool) -> None:
        for link in self._links.values():
            with suppress(OSError):  # reading finds out what became of it
                del link.outgoing[: link.connection.send(link.outgoing)]
                if closing and not link.outgoing:
                    link.connection.shutdown(socket.SHUT_WR)

    def _admit(self, connection: socket.socket, node: int) -> None:
        if node not in self._heard_at or node in self._links:
            connection.close()
            return
        link = self._links[node] = _Link(connection)
        link.outgoing += b"".join(self._latest.values())
        self._selector.register(connection, selectors.EVENT_READ, lambda: self._read(node, link))

    def _pass_on(self, news: wire.News) -> None:
        if self._node == 0 and isinstance(news, NodeSaid):  # those were for the hub alone
            news = news._replace(view=news.view._replace(standings=(), loads=()))
        line, key = wire.encode(news), (news.node, type(news))
        if line == self._latest.get(key):
            return
        self._latest[key] = line
        for node, link in self._links.items():
            if node != news.node:
                link.outgoing += line

    def _read(self, node: int, link: _Link) -> None:
        try:
            data = link.connection.recv(1 << 20)
        except BlockingIOError:
            return
        except OSError:
            data = b""
        if not data:
            self._lose(node, "has lost its launcher")
            return
        self._heard_at[node] = self._stopwatch.elapsed
        *lines, link.incoming = (link.incoming + data).split(b"\n")
        for line in filter(None, lines):
            self._learn(wire.decode(line))

    def _learn(self, news: wire.News) -> None:
        if self._node == 0:
            self._pass_on(news)
        self._post(news)

    def _lose(self, node: int, how: str) -> None:
        if link := self._links.pop(node, None):
            self._selector.unregister(link.connection)
            link.connection.close()
        if self._heard_at.pop(node, None) is not None:
            self._learn(NodeLost(node, time.time(), how))
