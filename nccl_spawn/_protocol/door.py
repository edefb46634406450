"""How a process that we did not launch reaches its supervisor.

The socket's name is abstract, so anyone can take it or connect to it. Each side asks the kernel who
the other is, and the first message, which is plain text, shows that both speak the same protocol.
"""

import os
import socket
import zlib
from _socket import socket as plain_socket  # `socket.socket` may be a library's
from contextlib import closing, suppress
from functools import cache
from io import FileIO  # `open` may be a test's mock
from typing import Any, NamedTuple

from .channel import Channel
from .visits import other_end

VARIABLE = "NCCL_SPAWN_JOB"  # nccl_spawn.pth names it too
PATIENCE = 30.0


class Address(NamedTuple):
    name: str
    child: int  # the launched process, from which the variable is inherited
    store_port: int = 0  # at which the supervisor hosts a store, if that is asked for

    def __str__(self) -> str:
        return ":".join(map(str, self))

    @staticmethod
    def inherited() -> "Address | None":
        name, *numbers = os.environ.get(VARIABLE, "").split(":")
        is_ours = len(numbers) == 2 and all(map(str.isdecimal, numbers))
        return Address(name, *map(int, numbers)) if is_ours else None


def socket_name(name: str) -> str:
    return f"\0nccl_spawn/door/{name}"


@cache
def protocol() -> str:
    """It changes with any file of this folder, so no number has to be kept up."""
    total, folder = 0, os.path.dirname(__file__)
    for name in sorted(each for each in os.listdir(folder) if each.endswith(".py")):
        with FileIO(os.path.join(folder, name)) as file:
            total = zlib.crc32(file.read(), total)
    return f"{total:08x}"


def ask(address: Address, question: object) -> tuple[Any, list[int], int]:
    """Return the answer, its descriptors and the supervisor's pid. None: there was no answer."""
    with suppress(OSError):
        connection: Any = plain_socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
        with closing(connection):
            connection.settimeout(None)
            connection.connect(socket_name(address.name))
            pid, user = other_end(connection)
            with closing(Channel(connection.detach())) as channel:
                if user == os.geteuid() and channel.send(protocol()) and channel.send(question):
                    channel.wait(PATIENCE)
                    return next(channel.receive(), None), channel.received_fds, pid
    return None, [], 0
