"""A rank's descriptors, and whether they and its supervisor are still there.

If the script closes them, the rank can still be signalled and killed, but not freed from NCCL, and
its result under run() is lost, which is an error.
"""

import os
import posix
from contextlib import suppress

from .._protocol.channel import Channel
from .._protocol.messages import RankFds
from .._protocol.step_counter import StepCounter
from .._system.descriptors import move_up
from .._system.lifeline import Lifeline
from .._system.pristine import select
from .._system.process import Process


class Connection:
    def __init__(self, given: RankFds, supervisor: Process) -> None:
        fds = self.fds = RankFds(*map(move_up, given))
        self.channel = Channel(fds.channel)
        self.steps = StepCounter(fds.step_counter)
        self._supervisor = supervisor
        self.orphaned = False
        self.detached = False  # the user's code has closed the channel, and the rank goes on
        self._lifeline = Lifeline(supervisor, fds.channel, tether=fds.tether)

    def wait(self, seconds: float) -> list[object]:
        """Return the supervisor's messages. Only the watchdog calls this.

        It must do so every second or so, since nothing announces that a descriptor is closed.
        """
        alive = self._lifeline.wait(seconds)
        messages = list(self.channel.receive()) if self._lifeline.was_woken else []
        if not self.detached and not _is_open(self.fds.channel):
            self._detach()
        if not alive or (self.channel.ended and not self.detached):
            self.channel.ended = self.orphaned = True
        return messages

    def is_abandoned(self) -> bool:
        """Whether the supervisor is gone or done with the job, without waiting for the watchdog."""
        tether = select.poll()
        tether.register(self.fds.tether, select.POLLIN)
        with suppress(OSError):  # with no descriptor to spare, the tether must do
            if not self._supervisor.stat():
                return True
        return any(events & select.POLLHUP for _, events in tether.poll(0))

    def has_stop_begun(self) -> bool:
        """The supervisor says so here before it signals anyone."""
        with suppress(OSError):
            return not self.detached and self.steps.is_stopping()
        return False

    def take_step_counter(self) -> None:
        """Put the one that has just come in place of ours."""
        fd = self.channel.received_fds.pop()
        os.dup2(fd, self.fds.step_counter, inheritable=False)
        os.close(fd)
        self.steps = StepCounter(self.fds.step_counter)

    def close(self) -> None:
        """In a forked child."""
        if not self.detached:
            self.channel.detach()
            self._lifeline.close()
            for fd in self.fds:
                with suppress(OSError):
                    os.close(fd)

    def _detach(self) -> None:
        self.detached = True
        self.channel.detach()
        self._lifeline.ignore(self.fds.channel)
        # Python and faulthandler go on writing to these numbers, which must not become a file's.
        for fd in (self.fds.channel, self.fds.dump):
            if not _is_open(fd):
                with suppress(OSError):
                    move_up(os.open(os.devnull, os.O_WRONLY | os.O_NONBLOCK), lowest=fd)


def _is_open(fd: int) -> bool:
    try:
        posix.get_inheritable(fd)  # `os` may be a fake file system's
    except OSError:
        return False
    return True
