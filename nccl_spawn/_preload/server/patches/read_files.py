"""Gives a forked rank its own place in each file that an import has left open for reading."""

import fcntl
import os
import stat
from contextlib import suppress


def reopen() -> None:
    """Files that are written keep their shared offset, so that no rank overwrites another."""
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if fd > 2 and flags & os.O_ACCMODE == os.O_RDONLY and stat.S_ISREG(os.stat(fd).st_mode):
                offset = os.lseek(fd, 0, os.SEEK_CUR)
                own = os.open(f"/proc/self/fd/{fd}", flags & ~os.O_NOFOLLOW)
                os.dup2(own, fd, os.get_inheritable(fd))
                os.close(own)
                os.lseek(fd, offset, os.SEEK_SET)
