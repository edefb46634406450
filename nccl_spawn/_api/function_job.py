"""A job that runs a Python function, joined and reported the way torch.multiprocessing does."""

import logging
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from multiprocessing import util

from .._policy.outcome import Outcome, RankEnd
from .._policy.state import Action, Halt, Joining, Kill, Send, Stop
from .._protocol.messages import Spec
from .._protocol.settings import Settings
from .._report import json_file as report
from .._report import last_screen as summary
from .._report.console import Console
from .._supervisor.job import Hooks, Job
from .._system import signals
from .._system.errors import LeakError
from .._system.process import Process, read
from .._system.sweep import is_shm_manager
from .caller_signals import Borrowed
from .spawning import Spawner, remove_semaphores

_RELAYED = (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, *signals.PASSED)


class FunctionJob(Hooks):
    def __init__(self, spawner: Spawner, nprocs: int, settings: Settings) -> None:
        self.spawner = spawner
        self.job = Job(settings, nprocs, Console(), self)
        self._stale_error = getattr(sys, "last_value", None)
        self._at_exit: util.Finalize | None = None

    def run(self, specs: Callable[[Spec], Spec], join: bool, daemon: bool) -> None:
        job = self.job
        relayed = tuple(each for each in _RELAYED if signal.getsignal(each) != signal.SIG_IGN)
        with self._attending() as borrowed:
            if join:
                job.post(Joining(True))
            job.launch(specs, lambda seat: self.spawner.start(seat, job.board.fd), relayed)
            if join or job.error or borrowed.deferred or borrowed.raised:
                job.wait()
            else:  # this runs before multiprocessing joins or terminates its children
                self._at_exit = util.Finalize(None, self._join_at_exit, (daemon,), exitpriority=100)
        if join or job.error:
            self.raise_unless_success()

    def join(self, joined: int, timeout: float | None, grace_period: float | None) -> None:
        """Wait until more than `joined` ranks have ended. After a failure, wait for them all."""
        job = self.job

        def ended() -> int:
            return sum(not rank.alive for rank in job.state.ranks)

        with self._attending() as borrowed:
            job.post(Joining(True, grace_period))
            job.wait(lambda: ended() > joined or job.state.stop, timeout)
            state = job.state
            ending = state.stop or state.failed_at is not None or ended() == len(state.ranks)
            if ending or borrowed.deferred or borrowed.raised:
                job.wait()
            else:
                job.post(Joining(False))
        if job.outcome and self._at_exit:
            self._at_exit.cancel()

    @contextmanager
    def _attending(self) -> Iterator[Borrowed]:
        """An exception in the caller, such as an alarm's, gets out only when the job is gone."""
        with Borrowed(self.job) as borrowed:
            try:
                yield borrowed
            except BaseException:
                self.job.post(Halt("caller", signal.SIGTERM))
                self.job.wait()
                raise
        borrowed.take_effect()

    def _join_at_exit(self, daemon: bool) -> None:
        crashed = getattr(sys, "last_value", None) is not self._stale_error and not hasattr(
            sys, "ps1"
        )
        if daemon or crashed or isinstance(sys.exc_info()[1], Exception | KeyboardInterrupt):
            self.job.post(Halt("caller", signal.SIGTERM))
        with suppress(KeyboardInterrupt):
            self.join(len(self.job.state.ranks), None, None)
        outcome = self.job.outcome
        if outcome and outcome.cause.kind in ("failure", "timeout"):  # nobody is left to raise to
            summary.show_cause(outcome, self.job.console)
            self.job.console.flush()

    # Hooks

    def on_action(self, stop: Stop | None, action: Action, pid: int) -> None:
        """Give torch's warnings, in its words, to its logger."""
        if stop is None or stop.reason != "failure":
            return
        if isinstance(action, Kill):
            text = "Unable to shutdown process %s via SIGTERM , forcefully exiting via SIGKILL"
        elif isinstance(action, Send) and action.signum == signal.SIGTERM:
            text = "Terminating process %s via signal SIGTERM"
        else:
            return
        logger = logging.getLogger("torch.multiprocessing.spawn")
        self.job.console.submit(partial(logger.warning, text, pid))

    def spares(self, process: Process) -> bool:
        """A rank's shared-memory manager must stay while the caller holds tensors through it."""
        if not is_shm_manager(process):
            return False
        maps = read(os.getpid(), "maps").splitlines()
        return any(b"/dev/shm/torch_" in line and b"(deleted)" not in line for line in maps)

    def on_end(self, outcome: Outcome) -> None:
        job = self.job
        if job.seats:
            remove_semaphores(job.guardian.marker)
        report.write(job.state.settings.report, outcome, job.console)
        summary.show_aftermath(outcome, job.console)
        first = outcome.failures[0] if outcome.cause.kind == "failure" else None
        if first and first.end in ("signalled", "hung"):  # torch's text has no room for the why
            summary.show_cause(outcome, job.console)
        job.console.flush()

    # Results

    def raise_unless_success(self) -> None:
        outcome = self.job.outcome
        assert outcome is not None
        error = self.job.error or self._error(outcome)
        if outcome.survivors:
            raise LeakError(summary.leak_text(outcome)) from error
        if error:
            raise error

    def results(self) -> list[object]:
        ends = (seat.ended for seat in self.job.seats)
        return [pickle.loads(end.result) if end and end.result else None for end in ends]

    def _error(self, outcome: Outcome) -> BaseException | None:
        cause = outcome.cause
        if cause.kind == "success":
            return None
        if cause.kind == "timeout":
            timeout = self.job.state.settings.timeout
            return TimeoutError(f"the job was stopped at its timeout of {timeout:g} s")
        if cause.kind != "failure":
            rank = outcome.ranks[cause.rank or 0]
            return _torch_error(
                rank._replace(exit_code=-(cause.signum or signal.SIGTERM), traceback="")
            )
        rank = outcome.failures[0]
        error, ended = _torch_error(rank), self.job.seats[rank.rank].ended
        if ended and ended.failure and ended.failure.pickled:
            with suppress(Exception):
                error.__cause__ = pickle.loads(ended.failure.pickled)
        return error


def _torch_error(rank: RankEnd) -> BaseException:
    from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

    code, index = rank.exit_code or 1, rank.rank
    error: BaseException
    if rank.traceback:
        text = f"\n\n-- Process {index} terminated with the following error:\n{rank.traceback}"
        error = ProcessRaisedException(text, index, rank.pid)
    else:
        name = signals.name(-code) if code < 0 else None
        how = f"signal {name}" if name else f"exit code {code}"
        error = ProcessExitedException(
            f"process {index} terminated with {how}", index, rank.pid, code, name
        )
    for spelling in ("pid", "error_pid"):  # torch renamed the first to the second
        setattr(error, spelling, rank.pid)
    return error
