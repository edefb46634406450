"""Starts and reaps the command line's own child processes."""

import os
import resource
import signal
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

from .._supervisor.rank_process import Exit, Started
from .._system.errors import UsageError
from .._system.marked_child import start_marked
from .._system.signals import PASSED, STOPS
from .._system.tree import Marker

_PR_SET_CHILD_SUBREAPER = 36


class Children:
    """It reaps every child, ours or adopted, so it suits only a process that is all ours."""

    def __init__(self) -> None:
        self._exits: dict[int, Exit | None] = {}
        self._unclaimed: dict[int, Exit] | None = None
        self.adopts = False
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if it is ignored, statuses are lost
        if os.getpid() == 1:
            self._expect_orphans()
        # We need several descriptors per rank. Ranks get back the limit that the user set.
        self._file_limit = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, min(hard, 1 << 16)), hard))

    def adopt_orphans(self) -> None:
        import ctypes

        if ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0):
            raise UsageError("--preload is refused: it needs a subreaper, and this kernel has none")
        self._expect_orphans()

    def _expect_orphans(self) -> None:
        self.adopts = True
        signal.signal(signal.SIGCHLD, lambda signum, frame: None)  # so that it wakes the loop

    def start(
        self,
        argv: Sequence[str],
        environment: Mapping[str, str],
        marker: Marker,
        streams: Sequence[int],
        fds: Sequence[int] = (),
    ) -> Started:
        """A child that is given `fds` runs our code first, which unblocks its signals."""
        before_exec = self.before_our_code if fds else self._restore_file_limit
        child = start_marked(argv, environment, marker, streams, fds, before_exec)
        child.returncode = 0  # keeps subprocess from reaping it behind our back
        return self._expect(child.pid, None)

    def before_our_code(self) -> None:
        """Call between fork and exec."""
        self._restore_file_limit()
        signal.pthread_sigmask(signal.SIG_BLOCK, (*STOPS, *PASSED))

    def _restore_file_limit(self) -> None:
        resource.setrlimit(resource.RLIMIT_NOFILE, self._file_limit)

    def adopt(self, fork: Callable[[], int]) -> Started:
        """`fork` returns the pid of a new orphan, which may have been reaped by then."""
        unclaimed = self._unclaimed = {}
        try:
            pid = fork()
        finally:
            self._unclaimed = None
        return self._expect(pid, unclaimed.get(pid))

    def _expect(self, pid: int, known: Exit | None) -> Started:
        self._exits[pid] = known

        def poll() -> Exit | None:
            self.reap()
            return self._exits[pid]

        return Started(pid, poll)

    def reap(self) -> None:
        with suppress(ChildProcessError):
            while (child := os.wait4(-1, os.WNOHANG))[0]:
                pid, status, usage = child
                exit = Exit(os.waitstatus_to_exitcode(status), 1024 * usage.ru_maxrss)
                if self._exits.get(pid, True) is None:
                    self._exits[pid] = exit
                elif self._unclaimed is not None:
                    self._unclaimed[pid] = exit
