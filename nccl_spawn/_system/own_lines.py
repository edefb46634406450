"""How a message of ours stands among what others write to standard error."""

import os
import stat
from contextlib import suppress

from .pristine import time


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


def stamp(host: str) -> str:
    """For the end of its first line, so that a search for how that begins still finds it."""
    return f" [{time.strftime('%Y-%m-%d %H:%M:%S')}{f' {host}' * bool(host)}]"


def log_identity(step: str) -> str:
    """The same for launchers whose standard error goes to one log. srun merges a `step`'s pipes."""
    file = os.fstat(2)
    if step:
        return f"{step} {file.st_ino if stat.S_ISREG(file.st_mode) else 'srun'}"
    with suppress(OSError), open("/proc/sys/kernel/random/boot_id") as machine:
        return f"{machine.read().strip()} {file.st_dev} {file.st_ino}"
    return os.urandom(8).hex()
