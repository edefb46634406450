"""Node 0's port, which anyone may reach. It lets in only those who know the attempt's token.

Until a connection has shown that, nothing from it is parsed, and it gets a fixed number of bytes,
a few seconds and one of a few places.
"""

import hmac
import os
import selectors
import socket
import struct
import time
from collections.abc import Callable
from functools import partial

from .terms import VERSION

_GREETING = struct.Struct("!16sHI")  # the token, the version and the node
GREETING_WAIT = 5.0
MOST_UNKNOWN = 32


def new_token() -> bytes:
    return os.urandom(16)


def greeting(token: bytes, node: int) -> bytes:
    return _GREETING.pack(token, VERSION, node)


def listen(address: str) -> socket.socket:
    """Listen on a free port: on loopback alone if that is where the nodes are."""
    if address == "localhost" or address.startswith("127."):
        return socket.create_server((address, 0), backlog=socket.SOMAXCONN)
    both = socket.has_dualstack_ipv6()
    family = socket.AF_INET6 if both else socket.AF_INET
    return socket.create_server(
        ("", 0), family=family, dualstack_ipv6=both, backlog=socket.SOMAXCONN
    )


class Gate:
    def __init__(
        self,
        listener: socket.socket,
        token: bytes,
        selector: selectors.BaseSelector,
        admit: Callable[[socket.socket, int], None],
    ) -> None:
        self._listener, self._token, self._selector, self._admit = listener, token, selector, admit
        self._unknown: dict[socket.socket, tuple[float, bytearray]] = {}  # the oldest first
        listener.setblocking(False)
        selector.register(listener, selectors.EVENT_READ, self._accept)

    def drop_the_slow(self) -> None:
        for connection, (since, _) in list(self._unknown.items()):
            # One more read, in case it was we who were paused.
            if time.monotonic() > since + GREETING_WAIT and not self._read(connection):
                self._forget(connection).close()

    def _accept(self) -> None:
        try:
            connection = self._listener.accept()[0]
        except (BlockingIOError, ConnectionError):
            return
        except OSError:  # out of descriptors, and the listener stays readable
            time.sleep(0.05)
            return
        connection.setblocking(False)
        self._unknown[connection] = time.monotonic(), bytearray()
        self._selector.register(connection, selectors.EVENT_READ, partial(self._read, connection))
        if not self._read(connection) and len(self._unknown) > MOST_UNKNOWN:
            self._forget(next(iter(self._unknown))).close()

    def _read(self, connection: socket.socket) -> bool:
        """Return whether the connection has been dealt with."""
        if connection not in self._unknown:
            return True
        said = self._unknown[connection][1]
        try:
            data = connection.recv(_GREETING.size - len(said))
        except BlockingIOError:
            return False
        except OSError:
            data = b""
        said += data
        if data and len(said) < _GREETING.size:
            return False
        self._forget(connection)
        token, version, node = _GREETING.unpack(said.ljust(_GREETING.size))
        if data and hmac.compare_digest(token, self._token) and version == VERSION:
            self._admit(connection, node)
        else:
            connection.close()
        return True

    def _forget(self, connection: socket.socket) -> socket.socket:
        del self._unknown[connection]
        self._selector.unregister(connection)
        return connection
