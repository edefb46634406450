"""Lets the supervisors of one attempt see each other's state.

Node 0 is a hub that passes each update on. These are plain sockets and not the rendezvous store,
because a store cannot tell that a client has died, and its calls can block past their timeout.
"""

import hmac
import json
import selectors
import socket
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from .._system.signals import background

HEARTBEAT = 1.0
SILENCE = 15.0
_GREETING_LIMIT = 1000


def listen(address: str) -> socket.socket:
    """Listen on a free port: on loopback alone if that is where the nodes are."""
    if address == "localhost" or address.startswith("127."):
        return socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", 0), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
    )


class _Link:
    def __init__(self, connection: socket.socket, node: int | None) -> None:
        connection.setblocking(False)
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.connection, self.node = connection, node
        self.incoming, self.outgoing = bytearray(), bytearray()


class Mesh:
    """`facts[node]` holds the latest value that the node has published for each key."""

    def __init__(self, node: int, nodes: int, token: str, endpoint: socket.socket) -> None:
        """`endpoint` is the hub's listener, or another node's connection to it."""
        self.node = node
        self.facts: list[dict[str, Any]] = [{} for _ in range(nodes)]
        self.on_change: Callable[[], None] = lambda: None
        self.changed = threading.Event()
        self._token = token
        self._outbox: deque[list[Any]] = deque()
        self._links: list[_Link] = []
        self._heard = dict.fromkeys(range(1, nodes) if node == 0 else [0], time.monotonic())
        self._closing_until: float | None = None
        self._selector = selectors.DefaultSelector()
        self._woken, self._waker = socket.socketpair()
        self._waker.setblocking(False)
        self._selector.register(self._woken, selectors.EVENT_READ, lambda: self._woken.recv(4096))
        if node == 0:
            endpoint.setblocking(False)
            self._selector.register(endpoint, selectors.EVENT_READ, lambda: self._accept(endpoint))
        else:
            self._queue(self._add(endpoint, 0), [node, "token", token])
        self._thread = background("nodes", self._run)

    def publish(self, key: str, value: object) -> None:
        if self.facts[self.node].get(key) != value:
            self.facts[self.node][key] = value
            self._outbox.append([self.node, key, value])
            self._wake()

    def close(self) -> None:
        """Send what is queued, and wait briefly for the other ends to close."""
        self._closing_until = time.monotonic() + 2
        self._wake()
        self._thread.join()
        self._waker.close()

    def _wake(self) -> None:
        with suppress(OSError):  # the thread has been woken already, or has ended
            self._waker.send(b"x")

    def _run(self) -> None:
        last = beat = time.monotonic()
        while self._closing_until is None or (self._links and last < self._closing_until):
            busy = self._closing_until or any(link.outgoing for link in self._links)
            for key, _ in self._selector.select(0.01 if busy else HEARTBEAT):
                key.data()
            now = time.monotonic()
            if now - last > 3 * HEARTBEAT:  # it was we who were paused
                self._heard = dict.fromkeys(self._heard, now)
            last, closing = now, self._closing_until
            if now >= beat and not closing:
                beat = now + HEARTBEAT
                self._broadcast([])
            for node in [node for node, at in self._heard.items() if now - at > SILENCE]:
                self._lose(node, f"has been silent for {SILENCE:g} s")
            while self._outbox:
                self._broadcast(self._outbox.popleft())
            for link in self._links:
                with suppress(OSError):  # reading finds out what became of it
                    del link.outgoing[: link.connection.send(link.outgoing)]
                    if closing and not link.outgoing:
                        link.connection.shutdown(socket.SHUT_WR)
        for key in list(self._selector.get_map().values()):
            key.fileobj.close()  # type: ignore[union-attr]
        self._selector.close()

    def _add(self, connection: socket.socket, node: int | None) -> _Link:
        link = _Link(connection, node)
        self._links.append(link)
        self._selector.register(connection, selectors.EVENT_READ, lambda: self._read(link))
        return link

    def _accept(self, listener: socket.socket) -> None:
        with suppress(OSError):
            self._add(listener.accept()[0], None)

    def _queue(self, link: _Link, message: list[Any]) -> None:
        link.outgoing += json.dumps(message).encode() + b"\n"

    def _broadcast(self, message: list[Any], source: _Link | None = None) -> None:
        for link in self._links:
            if link is not source and link.node is not None:
                self._queue(link, message)

    def _read(self, link: _Link) -> None:
        try:
            data = link.connection.recv(1 << 16)
            *lines, link.incoming = (link.incoming + data).split(b"\n")
            for line in lines:
                self._receive(link, json.loads(line))
        except BlockingIOError:
            return
        except (OSError, ValueError, TypeError):
            data = b""
        if link.node in self._heard:
            self._heard[link.node] = time.monotonic()
        if not data or (link.node is None and len(link.incoming) > _GREETING_LIMIT):
            self._drop(link)
            if link.node is not None:
                self._lose(link.node, "has lost its launcher")

    def _receive(self, link: _Link, message: list[Any]) -> None:
        if not message:
            return
        node, key, value = message
        if link.node is not None:
            self._learn(node, key, value, link)
            return
        if not hmac.compare_digest(value, self._token) or node not in self._heard:
            raise ValueError("not a node of this job")
        link.node = node
        for other, facts in enumerate(self.facts):
            for known in list(facts.items()):
                self._queue(link, [other, *known])

    def _learn(self, node: int, key: str, value: object, source: _Link | None = None) -> None:
        self.facts[node][key] = value
        if self.node == 0:
            self._broadcast([node, key, value], source)
        self.on_change()
        self.changed.set()

    def _drop(self, link: _Link) -> None:
        if link in self._links:
            self._links.remove(link)
            self._selector.unregister(link.connection)
            link.connection.close()

    def _lose(self, node: int, how: str) -> None:
        for link in [link for link in self._links if link.node == node]:
            self._drop(link)
        if self._heard.pop(node, None) is not None:
            self._learn(node, "lost", [time.time(), how])
