"""The shared memory that tells a rank that NCCL is being aborted, somewhere in the job.

A message would not do. The main thread must be able to read it when the watchdog has not had the
GIL, and ranks must still be able to warn each other when their supervisor is dead.
"""

import posix  # `os` may be a fake file system's
import struct
from typing import NamedTuple

from .records import record

_LAYOUT = struct.Struct("II")
SIZE = _LAYOUT.size  # bytes, at the start of the step counter's file


@record
class Mark(NamedTuple):
    """Rounds of aborts are numbered from 1. A job that recovers can have several."""

    announced: int = 0
    begun: int = 0

    @staticmethod
    def read(fd: int) -> "Mark":
        return Mark(*_LAYOUT.unpack(posix.pread(fd, SIZE, 0)))

    def write(self, fd: int) -> None:
        posix.pwrite(fd, _LAYOUT.pack(*self), 0)
