"""Frees a thread that is blocked in Gloo or in a store, by shutting down the sockets under it.

Gloo has no abort. With TORCH_GLOO_LAZY_INIT a group's sockets are not known.
"""

import os
import posix  # `os` may be a fake file system's
import socket
import struct
from _socket import socket as plain_socket  # `socket.socket` may be a library's
from collections.abc import Callable, Iterable
from contextlib import suppress

from ..._system import process

# backoff, unacked, bytes_acked, bytes_received, notsent_bytes
_TCP_INFO = struct.Struct("=4xB19xI92xQQ8xI")
# last_data_sent, last_data_recv, bytes_acked, bytes_received
_RECENT = struct.Struct("=44xI4xI64xQQ")
_LARGE, _LATELY = 500_000, 1000  # bytes, milliseconds
_UNANSWERED = 3  # timeouts in a row, as on the way to a node that is lost

store_ports: set[int] = set()
_of_group: dict[str, set[int]] = {}  # inodes, by the group's name


def note_group(name: str, fds: Iterable[int]) -> None:
    _of_group[name] = set(filter(None, map(_identity, fds)))


def cut_gloo() -> int:
    """Return how many connections were cut."""
    return _cut(_is_gloo)


def cut_groups(names: Iterable[str]) -> int:
    wanted = set().union(*(_of_group.get(name, ()) for name in names))
    return _cut(lambda each: _identity(each.fileno()) in wanted and _is_gloo(each))


def cut_unlisted(names: Iterable[str]) -> int:
    """Cut what belongs to none of these groups: one made by hand, or connected at its first use."""
    known = set().union(*(_of_group.get(name, ()) for name in names))
    return _cut(lambda each: _identity(each.fileno()) not in known and _is_gloo(each))


def _identity(fd: int) -> int | None:
    with suppress(OSError):
        return posix.fstat(fd).st_ino
    return None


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
        and not _is_store(connection)
    )


def gloo_traffic(or_lost: bool = False) -> int | None:
    """How many bytes Gloo has moved. None while some are on their way, unless that is lost."""
    moved: list[int | None] = []

    def measure(connection: plain_socket) -> None:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _TCP_INFO.size)
        tries, unacked, sent, received, unsent = _TCP_INFO.unpack(info.ljust(_TCP_INFO.size, b"\0"))
        is_moving = (unacked or unsent) and not (or_lost and tries >= _UNANSWERED)
        moved.append(None if is_moving else sent + received)

    _visit(_is_gloo, measure)
    return None if None in moved else sum(filter(None, moved))


def is_transferring() -> bool:
    """Whether a large transfer is under way. Linux does not count `recv` as a read."""

    def is_busy(connection: plain_socket) -> bool:
        info = connection.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _RECENT.size)
        since_sent, since_received, *moved = _RECENT.unpack(info.ljust(_RECENT.size, b"\0"))
        is_large = sum(moved) > _LARGE and not _is_store(connection)
        return is_large and bool(min(since_sent, since_received) < _LATELY)

    return bool(_visit(is_busy, lambda connection: None))


def gloo_ticks(with_main: bool) -> int | None:
    """The CPU time of the threads that do a Gloo operation's work. None if one is at it now."""
    pid, total = os.getpid(), 0
    for each in map(int, posix.listdir("/proc/self/task")):
        is_gloos = process.read(pid, f"task/{each}/comm") == b"pt_gloo_runloop\n"
        if is_gloos or (with_main and each == pid):
            fields = process.stat_fields(pid, f"task/{each}/stat")
            if fields[0] != b"S":
                return None
            total += sum(map(int, fields[11:13]))
    return total


def _cut(wanted: Callable[[plain_socket], bool]) -> int:
    return _visit(wanted, lambda connection: connection.shutdown(socket.SHUT_RDWR))


def _visit(wanted: Callable[[plain_socket], bool], act: Callable[[plain_socket], None]) -> int:
    visited = 0
    for name in posix.listdir("/proc/self/fd"):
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
                    act(connection)
                    visited += 1
            finally:
                connection.detach()
    return visited
