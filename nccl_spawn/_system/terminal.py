"""Questions about the terminal."""

import os
import stat
from contextlib import suppress


def owns_terminal() -> bool:
    """Whether standard input is a terminal that a rank may read.

    Ranks are in sessions of their own, so nothing else would keep those of a background job from
    taking lines meant for the shell.
    """
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return os.isatty(0)  # not our controlling terminal, as inside another job's rank


def line_break(fd: int) -> bytes:
    """To begin a line where others write too, as a progress bar does. Only a file shows its end."""
    with suppress(OSError):
        if stat.S_ISREG((file := os.fstat(fd)).st_mode):
            readable = os.open(f"/proc/self/fd/{fd}", os.O_RDONLY)
            try:
                return b"\n" * (os.pread(readable, 1, max(file.st_size - 1, 0)) not in b"\n")
            finally:
                os.close(readable)
    return b"\n"


def has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
