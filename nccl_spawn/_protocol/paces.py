"""How fast each rank gets on. Its watchdog leaves that in the step counter's file.

So a list of jobs asks no rank, and has an answer for one that holds the GIL or is paused.
"""

import posix  # `os` may be a fake file system's
import struct
from typing import NamedTuple

from .step_counter import spare_words

_LAYOUT = struct.Struct("dd?")


class Pace(NamedTuple):
    moved_at: float = 0.0  # time.monotonic(), when an operation had last begun or ended
    rate: float = 0.0  # operations a second
    rests: bool = False  # it spins in a wait for the GPU, or polls, so its CPU time is no work

    @staticmethod
    def read(fd: int, local_rank: int) -> "Pace":
        return Pace(*_LAYOUT.unpack(posix.pread(fd, _LAYOUT.size, spare_words(local_rank))))

    def write(self, fd: int, local_rank: int) -> None:
        posix.pwrite(fd, _LAYOUT.pack(*self), spare_words(local_rank))
