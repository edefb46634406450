"""The supervisor's side of one rank: its descriptors, and the record of what it said and did."""

import os
import signal
import time
from collections.abc import Callable
from typing import NamedTuple

from .._policy.outcome import Blame, RankEnd
from .._policy.state import Rank, Stop
from .._protocol import messages as m
from .._protocol.channel import Channel, anonymous_file
from .._report import stacks
from .._system import signals
from .._system.process import Process


class Exit(NamedTuple):
    code: int
    peak_memory: int | None = None


class Started(NamedTuple):
    pid: int
    poll: Callable[[], Exit | None]


class Seat:
    def __init__(self, spec: m.Spec) -> None:
        self.spec = spec
        self.channel, self.rank_fd = Channel.pair()
        self.dump_fd = -1
        self.pidfd: int | None = None
        self.process: Process | None = None
        self.poll: Callable[[], Exit | None] = lambda: None
        self.gone_at: float | None = None
        self.exit: Exit | None = None
        self.main_thread: int | None = None
        self.stack: m.Stack | None = None
        self.ended: m.Ended | None = None
        self.notes: list[str] = []
        self._unwinding: m.Failure | None = None
        self._stopped_at: float | None = None  # when the stop reached the user's code
        self._crash: tuple[m.Frame, ...] = ()

    def launch(self, start: "Callable[[Seat], Started]") -> None:
        try:
            self.dump_fd = anonymous_file()
            pid, self.poll = start(self)
        finally:
            os.close(self.rank_fd)
        self.process = Process.of(pid)
        self.pidfd = self.process.pidfd()

    def note(self, message: object, stopping: bool) -> None:
        match message:
            case m.Ready(main_thread):
                self.main_thread = main_thread
            case m.Stack():
                self.stack = message
            case m.Unwinding(failure):
                self._unwinding = failure
            case m.Ended():
                self.ended = message
            case m.Raised(at) | m.Taken(_, False, at) if stopping:
                self._stopped_at = self._stopped_at or at

    def note_signal(self) -> None:
        """We are sending the stop signal. A rank with no watchdog will not say that it took it."""
        if self.main_thread is None:
            self._stopped_at = time.monotonic()

    def note_exit(self, exit: Exit) -> None:
        self.exit = exit
        if exit.code < 0:
            _, fatal, dump = self.dump().rpartition("Fatal Python error")
            if fatal:
                self._crash = stacks.parse_dump(dump, None)
                self._crash = self._crash or stacks.parse_dump(dump, self.main_thread)

    def dump(self, offset: int = 0) -> str:
        """What faulthandler has written."""
        size = os.fstat(self.dump_fd).st_size
        return os.pread(self.dump_fd, size, offset).decode(errors="replace")

    def close(self) -> None:
        self.channel.close()
        for fd in (self.dump_fd, self.pidfd):
            if fd is not None and fd >= 0:
                os.close(fd)
        self.dump_fd, self.pidfd = -1, None
        self.poll = lambda: None

    def judge(self, rank: Rank, stop: Stop | None) -> RankEnd:
        end, blame, failure = self._classify(rank, stop)
        code = self.exit.code if self.exit else -signal.SIGKILL
        at = failure.at if failure else self.gone_at or time.monotonic()
        if blame == Blame.OWN and failure and failure.communication:
            blame = Blame.COMMUNICATION
        # A crash is never a way of obeying a stop, unless we have aborted under its feet.
        crashed = end == "signalled" and self.main_thread is not None and rank.abort_at is None
        if blame != Blame.NONE and not crashed and at >= (self._stopped_at or float("inf")):
            blame = Blame.AFTER_STOP
        return RankEnd(
            rank=self.spec.rank,
            pid=self.process.pid if self.process else None,
            end=end,
            exit_code=failure.exit_code if failure else code,
            blame=blame,
            at=at + time.time() - time.monotonic(),
            summary=failure.summary if failure else _exit_text(code),
            traceback=failure.traceback if failure else "",
            notes=tuple(self.notes),
            stack=self._crash or (self.stack.frames if self.stack else ()),
            peak_memory=self.exit.peak_memory if self.exit else None,
            aborted=rank.aborted,
            host=os.uname().nodename,
        )

    def _classify(self, rank: Rank, stop: Stop | None) -> tuple[str, Blame, m.Failure | None]:
        code = self.exit.code if self.exit else -signal.SIGKILL
        killed = rank.killed_at is not None and code == -signal.SIGKILL

        def hung(forced_at: float | None) -> bool:
            """With no stop, we use force only on ranks that are all in teardown."""
            return forced_at is not None and (stop is None or forced_at < stop.at)

        if self.ended and self.ended.interrupted:
            return (
                ("hung", Blame.OWN, None) if hung(rank.abort_at) else ("stopped", Blame.NONE, None)
            )
        # What was in flight in destroy counts only if the rank never got to say more.
        failure = self.ended.failure if self.ended else self._unwinding if killed else None
        if failure:
            return ("raised" if failure.traceback else "exited"), Blame.OWN, failure
        if code == 0:
            return "finished", Blame.NONE, None
        if killed:
            unfinished = not self.ended and hung(rank.killed_at)
            return ("hung", Blame.OWN, None) if unfinished else ("killed", Blame.NONE, None)
        if stop and -code == stop.signum and (rank.signalled or rank.heard):
            return "stopped", Blame.NONE, None
        return ("signalled" if code < 0 else "exited"), Blame.OWN, None


def _exit_text(code: int) -> str:
    return f"signal {signals.name(-code)}" if code < 0 else f"exit code {code}"
