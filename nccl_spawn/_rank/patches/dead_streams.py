"""In a stop, sends what is written to a pipe or terminal that has gone to /dev/null instead.

Ctrl-C ends `tee` at the same moment as it reaches the launcher, so a write can fail before the rank
knows of the stop. That is why the streams are guarded from the start.
"""

import errno
import io
import os
import stat
import sys
from contextlib import suppress
from typing import Any

from ..._system import dead_pipes
from ..._system.pristine import time
from .. import current

_GONE = (errno.EPIPE, errno.EIO, errno.ECONNRESET)
_STOP_WAIT = 1.0


def install() -> None:
    for stream in (sys.__stdout__, sys.__stderr__):
        buffer = getattr(stream, "buffer", None)
        file = getattr(buffer, "raw", buffer)
        with suppress(OSError, ValueError):  # it may be closed
            if type(file) is io.FileIO and not stat.S_ISREG(os.fstat(file.fileno()).st_mode):
                _guard(file)


def _guard(file: io.FileIO) -> None:
    wait = _STOP_WAIT

    def write(data: Any, /) -> int:
        nonlocal wait
        try:
            # Python runs signal handlers after a call, but not after an unpacking. If one raised
            # here, a buffered stream would write the same bytes again.
            [written] = map(io.FileIO.write, [file], [data])
            return written
        except OSError as error:
            if error.errno not in _GONE:
                raise
            seconds, wait = wait, 0
            if not _is_stopping(seconds):  # as after `| head`
                raise
        dead_pipes.silence(file.fileno())
        return io.FileIO.write(file, data)

    vars(file)["write"] = write


def _is_stopping(within: float) -> bool:
    deadline = time.monotonic() + within
    while rank := current.rank:
        if rank.stopping or rank.pending.has_stopped:
            return True
        if time.monotonic() >= deadline:
            break
        time.sleep(0.01)
    return False
