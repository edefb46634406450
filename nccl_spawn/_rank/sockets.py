"""Frees a thread that is blocked in Gloo or in a store, by shutting down the sockets under it."""

import os
import socket
from _socket import socket as plain_socket  # `socket.socket` may be a library's
from collections.abc import Callable
from contextlib import suppress

store_ports: set[int] = set()


def cut_gloo() -> int:
    """Return how many connections were cut."""
    return _cut(lambda each: _is_gloo(each) and not _is_store(each))


def cut_stores() -> int:
    return _cut(lambda each: each.getpeername()[1] in store_ports)


def _is_store(connection: plain_socket) -> bool:
    return not store_ports.isdisjoint((connection.getsockname()[1], connection.getpeername()[1]))


def _is_gloo(connection: plain_socket) -> bool:
    # Gloo does not expose its sockets. They are inheritable, which Python's are not, and it sets
    # these three options on each.
    return bool(
        os.get_inheritable(int(connection.fileno()))
        and connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY)
        and any(connection.getsockopt(socket.SOL_SOCKET, socket.SO_RCVTIMEO, 16))
        and any(connection.getsockopt(socket.SOL_SOCKET, socket.SO_SNDTIMEO, 16))
    )


def _cut(wanted: Callable[[plain_socket], bool]) -> int:
    cut = 0
    for name in os.listdir("/proc/self/fd"):
        with suppress(OSError):
            if not os.readlink(f"/proc/self/fd/{name}").startswith("socket:"):
                continue
            # SOCK_NONBLOCK only stops Python from applying its default timeout to the descriptor.
            kind = socket.SOCK_STREAM | socket.SOCK_NONBLOCK
            connection = plain_socket(type=kind, fileno=int(name))
            try:
                # A listener has no peer and fails here. Gloo aborts if that one is shut down.
                connection.getpeername()
                if connection.family in (socket.AF_INET, socket.AF_INET6) and wanted(connection):
                    connection.shutdown(socket.SHUT_RDWR)
                    cut += 1
            finally:
                connection.detach()
    return cut
