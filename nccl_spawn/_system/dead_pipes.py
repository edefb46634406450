"""Points standard output and error at /dev/null if their reader has gone."""

import os
from contextlib import suppress

from .descriptors import open_on
from .pristine import select


def discard() -> None:
    """For the writes that do not pass through `sys`: native code's, new children's, and those
    of a stream that the script has opened again.
    """
    poll = select.poll()
    for fd in (1, 2):
        poll.register(fd, 0)
    for fd, events in poll.poll(0):
        if events & (select.POLLERR | select.POLLHUP):
            with suppress(OSError):
                # Not standard input, which may be the same terminal.
                for each in (fd, *open_on(os.fstat(fd)) - {0, 1, 2}):
                    silence(each)


def silence(fd: int) -> None:
    null = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null, fd, inheritable=os.get_inheritable(fd))
    os.close(null)
