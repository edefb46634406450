"""The socket at which the job's other processes ask to be ranks. Nothing here waits for one."""

import os
import socket
from _socket import socket as plain_socket  # `socket.socket` may be a library's
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any

from .._policy.events import Event, Unwatched
from .._protocol import door, visits
from .._protocol.channel import Channel
from .._system.process import Process
from .._system.sweep import describe
from .._system.tree import Tree
from .loop import Loop

# It takes over the channel, on which the process awaits its answer.
Answerer = Callable[[Process, object, Channel], Iterable[Event]]


class Door:
    def __init__(self, loop: Loop, tree: Tree, answer: Answerer) -> None:
        self._loop, self._tree, self._answer = loop, tree, answer
        self._unheard: dict[Channel, list[object]] = {}  # with what each has said so far
        self.name = os.urandom(8).hex()
        kind = socket.SOCK_SEQPACKET | socket.SOCK_NONBLOCK
        self._listener: Any = plain_socket(socket.AF_UNIX, kind)
        with suppress(OSError):  # the job runs all the same
            self._listener.bind(door.socket_name(self.name))
            self._listener.listen(socket.SOMAXCONN)
            loop.watch(self._listener.fileno(), self._admit)

    def close(self) -> None:
        self._loop.unwatch(self._listener.fileno())
        with suppress(OSError):  # a child that the caller has forked holds a copy
            self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()
        for channel in list(self._unheard):
            self._take(channel).close()

    def _admit(self) -> Iterable[Event]:
        try:
            connection: Any = plain_socket(fileno=self._listener._accept()[0])
        except (BlockingIOError, ConnectionError):
            return ()
        except OSError:  # out of descriptors. It would stay readable, and the loop would spin
            self.close()
            return ()
        pid, user = visits.other_end(connection)
        process, channel = Process.of(pid), Channel(connection.detach())
        members = (self._tree.marked([pid]) or self._tree.members()) if user == os.geteuid() else {}
        if process not in members:
            channel.close()
            return ()
        self._unheard[channel] = []
        self._loop.watch(channel.fd, partial(self._hear, process, channel))
        return ()

    def _hear(self, process: Process, channel: Channel) -> Iterable[Event]:
        if (said := self._unheard.get(channel)) is None:
            return ()
        for message in channel.receive():
            said.append(message)
            if said[0] != door.protocol():
                self._take(channel).close()
                return [Unwatched(describe([process]))]
            if len(said) == 2:
                return self._answer(process, message, self._take(channel))
        if channel.ended:
            self._take(channel).close()
        return ()

    def _take(self, channel: Channel) -> Channel:
        self._loop.unwatch(channel.fd)
        del self._unheard[channel]
        return channel
