"""Has a forked rank's exit close the files that its script has left open.

The collector leaves the preloaded objects alone, and so whatever the script has hung on them. To
search them copies all their pages, so that is done only if there is a file to close.
"""

import atexit
import fcntl
import gc
import os
import stat
from contextlib import suppress


def install() -> None:
    """In the server, before the imports, so that this runs after their exit handlers."""
    atexit.register(_unfreeze_if_needed)


def _unfreeze_if_needed() -> None:
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            now, mode = os.stat(fd), fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE
            if fd > 2 and mode != os.O_RDONLY and stat.S_ISREG(now.st_mode) and now.st_nlink:
                gc.unfreeze()
