"""Waits for input, or for the end of the process that one serves."""

import os
from contextlib import suppress

from .descriptors import move_up
from .pristine import select
from .process import Process

_LOOK_EVERY = 0.25  # where there is no pidfd


class Lifeline:
    """End-of-file alone would not do: the owner's forked children hold its descriptors open."""

    def __init__(self, owner: Process, *inputs: int, tether: int | None = None) -> None:
        """`tether` is a pipe whose hang-up counts as the owner's end."""
        pidfd = owner.pidfd()
        self._owner = owner
        self._pidfd = None if pidfd is None else move_up(pidfd)
        self._ends = {fd for fd in (self._pidfd, tether) if fd is not None}
        self._poll = select.poll()
        self.was_woken = False  # in the last wait
        for fd in (*inputs, *self._ends):
            self._poll.register(fd, select.POLLIN)

    def wait(self, seconds: float | None = None) -> bool:
        """Return False if the owner is gone. May return early."""
        if self._pidfd is None:
            seconds = _LOOK_EVERY if seconds is None else min(seconds, _LOOK_EVERY)
        ready = self._poll.poll(None if seconds is None else 1000 * seconds)
        self.was_woken = bool(ready)
        for fd, events in ready:
            if events & select.POLLNVAL:
                self.ignore(fd)  # other code in this process has closed it
            elif fd in self._ends:
                return False
        with suppress(OSError):  # with no descriptor to spare, we find out later
            return self._pidfd is not None or self._owner.stat() is not None
        return True

    def ignore(self, fd: int) -> None:
        with suppress(KeyError):
            self._poll.unregister(fd)
        if fd == self._pidfd:
            self._pidfd = None

    def close(self) -> None:
        if self._pidfd is not None:
            with suppress(OSError):
                os.close(self._pidfd)


def leave_with(owner: Process) -> None:
    """Have this process exit when that one is gone."""
    from .threads import background

    def watch() -> None:
        lifeline = Lifeline(owner)
        while lifeline.wait():
            pass
        os._exit(0)

    background("lifeline", watch)
