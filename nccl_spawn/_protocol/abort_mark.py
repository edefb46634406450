"""The shared memory that tells a rank that NCCL is being aborted, somewhere in the job.

A message would not do. The main thread must be able to read it when the watchdog has not had the
GIL, and ranks must still be able to warn each other when their supervisor is dead.
"""

import posix  # `os` may be a fake file system's
from typing import NamedTuple

from .records import record

SIZE = 8  # bytes, at the start of the step counter's file


@record
class Mark(NamedTuple):
    """Rounds of aborts are numbered from 1. A job that recovers can have several."""

    announced: int = 0
    begun: int = 0

    @staticmethod
    def read(fd: int) -> "Mark":
        data = posix.pread(fd, SIZE, 0)
        return Mark(int.from_bytes(data[:4], "little"), int.from_bytes(data[4:], "little"))

    def write(self, fd: int) -> None:
        posix.pwrite(fd, b"".join(each.to_bytes(4, "little") for each in self), 0)
