"""Carries messages between a rank and its supervisor.

Each message is one packet. So threads and signal handlers need no lock to send, a rank that dies
never leaves half a message, and Python's one-byte signal wake-ups can share the socket.
"""

import errno
import os
import socket
from _socket import socket as plain_socket  # `socket.socket` may be a library's
from collections.abc import Iterator, Sequence
from pickle import dumps, loads  # as they are before a test mocks them
from typing import Any

from .._system.descriptors import file_holding, take_contents
from .._system.pristine import select
from .messages import Heard

_PACKET = 32 * 1024
_IN_FILE = b"in file"
MOST_FDS = 16
_BATCH = 1024  # more packets than the socket can hold


class Channel:
    def __init__(self, fd: int) -> None:
        self._socket: Any = plain_socket(fileno=fd)
        self._socket.setblocking(False)
        os.set_inheritable(fd, False)
        self.fd = fd
        self.ended = False
        self._was_reset = False
        self.received_fds: list[int] = []

    @staticmethod
    def pair() -> "tuple[Channel, int]":
        ours, theirs = socket.socketpair(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        return Channel(ours.detach()), theirs.detach()

    def send(self, message: object, *, wait: bool = True, fds: Sequence[int] = ()) -> bool:
        """Return whether it was sent. Without `wait`, a full socket drops it."""
        data = dumps(message, protocol=4)
        if len(data) <= _PACKET:
            return self._send(data, fds, wait)
        file = file_holding(data)
        try:
            return self._send(_IN_FILE, [*fds, file], wait)
        finally:
            os.close(file)

    def _send(self, data: bytes, fds: Sequence[int], wait: bool) -> bool:
        while not self.ended:
            try:
                if fds:
                    socket.send_fds(self._socket, [data], fds)
                else:
                    self._socket.send(data, socket.MSG_NOSIGNAL)
                return True
            except BlockingIOError:
                if not wait:
                    break
                self.wait(0.1, select.POLLOUT)
            except OSError:
                break
        return False

    def wait(self, seconds: float, event: int = select.POLLIN) -> None:
        poll = select.poll()
        poll.register(self.fd, event)
        poll.poll(1000 * seconds)

    def receive(self) -> Iterator[object]:
        """The messages that have arrived. One call takes a bounded number, whatever is sent."""
        for _ in range(_BATCH):
            if self.ended:
                return
            try:
                data, fds, _, _ = socket.recv_fds(self._socket, _PACKET, MOST_FDS)
            except BlockingIOError:
                return
            except OSError as error:
                # The peer left our messages unread. Linux says so once, and then gives us the
                # peer's own. gVisor says so for ever.
                if isinstance(error, ConnectionResetError) and not self._was_reset:
                    self._was_reset = True
                    continue
                data, fds = b"", []
            if data == _IN_FILE:
                if not fds:
                    raise OSError(errno.EMFILE, "no descriptor is left for a rank's message")
                data = take_contents(fds.pop())
            self.received_fds += fds
            if not data:
                self.ended = True
            else:
                yield Heard(data[0]) if len(data) == 1 else loads(data)

    def hang_up(self) -> None:
        """Unlike close(), this is heard although a forked child holds the descriptor too."""
        self._socket.shutdown(socket.SHUT_RDWR)

    def detach(self) -> None:
        """End the use of the descriptor, without closing it."""
        self.ended = True
        self._socket.detach()

    def close(self) -> None:
        self.ended = True
        self._socket.close()
