"""How `nccl-jobs` reaches a job: one word to its socket, and lines of JSON back.

The socket's name is abstract, so no file is ever left. Anyone can take such a name or connect to
it, so each side asks the kernel who the other is. The two may be of different releases: keep the
words and the fields, and only add to them.
"""

import os
import re
import socket
import struct
from typing import NamedTuple

from .._system.process import Process

STATE = b"state\n"
SHOW = b"show\n"
GLANCE = b"glance\n"  # a picture for which no rank is ever signalled
STOP = b"stop\n"  # the answer to these two comes when the job has ended
KILL = b"kill\n"

LONGEST_COMMAND = 2000

_NAME = re.compile(rb"@(nccl_spawn/(\d{1,9})/(\d{1,20})/(\d{1,9})/[0-9a-f]{16})$", re.MULTILINE)
_CREDENTIALS = struct.Struct("iII")


class JobId(NamedTuple):
    launcher: Process
    number: int  # among that process's jobs

    def __str__(self) -> str:
        return f"{self.launcher.pid}.{self.number}"

    def new_address(self) -> bytes:
        """Its end is random, so that nobody can take it first."""
        return b"\0nccl_spawn/%d/%d/%d/" % (*self.launcher, self.number) + _random()


def _random() -> bytes:
    return os.urandom(8).hex().encode()


def addresses(table: bytes) -> dict[bytes, JobId]:
    """In the text of /proc/net/unix: each name of ours, and the job that it claims to be."""
    return {
        b"\0" + name: JobId(Process(int(pid), int(born)), int(number))
        for name, pid, born, number in _NAME.findall(table)
    }


def other_end(connection: socket.socket) -> tuple[int, int]:
    """Its pid and uid."""
    packed = connection.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, _CREDENTIALS.size)
    pid, uid, _ = _CREDENTIALS.unpack(packed)
    return pid, uid
