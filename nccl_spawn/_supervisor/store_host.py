"""Hosts the store at the job's port, as torchrun does, but only once a client has asked for it."""

import socket
from collections.abc import Iterable
from contextlib import closing, suppress

from .._policy.events import Event
from .._protocol.channel import Channel
from .._system.assistant import Assistant
from .._system.interpreter import entry_code
from .._system.process import Process
from .loop import Loop


class StoreHost:
    """A rank that asks to host it before our process has loaded torch gets the port after all."""

    def __init__(self, loop: Loop, host: str, port: int) -> None:
        self._loop, self._address = loop, (host, port)
        self._claimant: Process | None = None
        self._assistant: Assistant | None = None
        self._is_up = False
        self._waiting: list[Channel] = []

    def on_question(self, process: Process, as_host: bool, channel: Channel) -> Iterable[Event]:
        self._waiting.append(channel)
        if as_host and not self._is_up:
            self._claimant = process
            self.close()
        elif self._is_up or (self._claimant and self._claimant.stat()):
            self._answer()
        elif self._assistant is None:
            self._assistant = Assistant(["-c", entry_code("_system.store_main")])
            self._loop.watch(self._assistant.socket.fileno(), self._on_loaded)
        return ()

    def close(self) -> None:
        assistant, self._assistant, self._is_up = self._assistant, None, False
        if assistant:
            self._loop.unwatch(assistant.socket.fileno())
            assistant.dismiss()
        self._answer()

    def _on_loaded(self) -> Iterable[Event]:
        if self._assistant and self._assistant.read():
            with (
                suppress(OSError),
                socket.create_server(self._address, backlog=socket.SOMAXCONN) as listener,
            ):
                socket.send_fds(self._assistant.socket, [b"\0"], [listener.fileno()])
                self._is_up = True
        else:
            self._is_up = False
        if self._is_up:
            self._answer()
        else:
            self.close()
        return ()

    def _answer(self) -> None:
        while self._waiting:
            with closing(self._waiting.pop()) as channel:
                channel.send(self._is_up, wait=False)
