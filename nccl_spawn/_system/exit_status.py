"""The exit status of a process that is another's child."""

import fcntl
import os
import struct
from contextlib import suppress

from .process import Process, stat_fields

_PIDFD_GET_INFO, _PIDFD_INFO_EXIT = 0xC040FF0B, 8
_INFO = struct.Struct("=Q52xi")


def of(process: Process, pidfd: int | None) -> int | None:
    """Negative for a signal. Before Linux 6.15 it is lost once the parent has taken it."""
    fields = stat_fields(process.pid)
    if len(fields) > 49 and fields[0] == b"Z" and int(fields[19]) == process.born:
        return os.waitstatus_to_exitcode(int(fields[49]))
    if pidfd is None:
        return None
    with suppress(OSError):
        answer = fcntl.ioctl(pidfd, _PIDFD_GET_INFO, _INFO.pack(_PIDFD_INFO_EXIT, 0))
        told, status = _INFO.unpack(answer)
        if told & _PIDFD_INFO_EXIT:
            return os.waitstatus_to_exitcode(status)
    return None
