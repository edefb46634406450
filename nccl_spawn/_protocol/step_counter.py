"""The shared memory through which should_stop() turns true at the same call on every rank.

Word 0 is the decision and each rank has a word that counts its calls. A rank counts and reads the
decision under a lock. The supervisor marks the decision pending and then reads the counts under
the same locks, so every call that was told "no stop" is in the counts that it reads.
"""

import fcntl
import mmap
import os
import posix  # `os` may be a fake file system's
from collections.abc import Callable
from functools import cached_property

from .._system.descriptors import anonymous_file
from .._system.pristine import time
from . import abort_mark

NO_STOP = 0
PENDING = -1
_WORD = 8
_EACH = 4  # words for each rank: its count, and three for paces.py


def spare_words(local_rank: int) -> int:
    """Their offset in the file."""
    return abort_mark.SIZE + _WORD * (2 + _EACH * local_rank)


class StepCounter:
    def __init__(self, fd: int) -> None:
        self.fd = fd

    @cached_property
    def _words(self) -> memoryview:
        # Not before it is needed: a map keeps a low descriptor, and closes that number at exit.
        return memoryview(mmap.mmap(self.fd, 0))[abort_mark.SIZE :].cast("q")

    @staticmethod
    def create(nprocs: int) -> "StepCounter":
        fd = anonymous_file()
        try:
            os.ftruncate(fd, abort_mark.SIZE + _WORD * (1 + _EACH * nprocs))
            counter = StepCounter(fd)
            counter.publish(NO_STOP)
            return counter
        except BaseException:
            os.close(fd)
            raise

    def publish(self, stop_at: int) -> None:
        self._words[0] = stop_at

    def is_stopping(self) -> bool:
        return any(posix.pread(self.fd, _WORD, abort_mark.SIZE))

    def is_last_call(self, local_rank: int, orphaned: Callable[[], bool]) -> bool:
        """Count a call of should_stop(), and answer it. With no supervisor, the answer is yes."""
        slot = 1 + _EACH * local_rank
        try:
            fcntl.lockf(self.fd, fcntl.LOCK_EX, 1, slot)
            call = self._words[slot] = self._words[slot] + 1
            stop_at = self._words[0]
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN, 1, slot)
        while stop_at == PENDING and not orphaned():
            time.sleep(0.001)
            stop_at = self._words[0]
        return orphaned() if stop_at in (NO_STOP, PENDING) else call >= stop_at

    def highest_count(self) -> int | None:
        """None if a rank is in a call: it may be stopped there, so we never wait for it."""
        try:
            fcntl.lockf(self.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            return None
        try:
            return max(self._words[1::_EACH])
        finally:
            fcntl.lockf(self.fd, fcntl.LOCK_UN)

    def close(self) -> None:
        self._words.release()  # and with it the map
        os.close(self.fd)
