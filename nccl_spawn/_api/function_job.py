"""A job that runs a Python function, supervised by a thread and joined as torch's are."""

import os
import pickle
import signal
import sys
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from multiprocessing import util
from weakref import proxy

from .._policy.actions import Action
from .._policy.events import Halt, Joining, Placed
from .._policy.outcome import Outcome
from .._policy.state import Rules, State
from .._protocol.messages import CURRENT_TEST, Spec
from .._protocol.settings import Settings
from .._report import json_file, last_screen
from .._report.answers import Facts
from .._report.console import Console
from .._supervisor.job import Job
from .._supervisor.loop import Loop
from .._supervisor.rank_process import RankProcess, Started
from .._system import own_end, signals
from .._system.errors import LeakError
from .._system.pristine import time
from .._system.process import Process, read
from .._system.sweep import is_shm_manager
from .._system.threads import background
from .._system.titles import command_line
from .._system.tree import Marker
from . import torch_errors
from .caller_signals import CallerSignals
from .spawning import Spawner, remove_semaphores

_RELAYED = (*signals.STOPS, *signals.PASSED)


@contextmanager
def private_world(nprocs: int, more: Mapping[str, str]) -> Iterator[Callable[[Spec], Spec]]:
    """Holds a port, and gives what places a rank: torchrun's variables, and `more`."""
    from .._supervisor import variables

    with variables.reserve_port() as reservation:
        port, run_id = reservation.getsockname()[1], variables.new_run_id()
        world = variables.World(variables.LOOPBACK, port, nprocs, nprocs, run_id, private=True)
        # A fork server does not have this one, which changes with each test.
        test = {name: os.environ[name] for name in [CURRENT_TEST] if name in os.environ}
        yield lambda spec: variables.place(
            spec._replace(environment={**spec.environment, **test, **more}), world
        )


class FunctionJob:
    _waits_for_the_rest = True

    def __init__(
        self,
        spawner: Spawner,
        nprocs: int,
        settings: Settings,
        place: Callable[[Spec], Spec] = lambda spec: spec,
        console: Console | None = None,
    ) -> None:
        self.spawner, self._place = spawner, place
        self.outcome: Outcome | None = None
        self._loop, self._console = Loop(), console or Console()
        rules = Rules(settings, nprocs, needs_results=spawner.collects, host=os.uname().nodename)
        rules = rules._replace(waits_for_the_rest=self._waits_for_the_rest)
        # A reference cycle would keep the caller's arguments alive.
        self._job = Job(rules, self._loop, self._console, proxy(self))
        self._marker: Marker | None = None
        self._changed = threading.Condition()
        self._thread: threading.Thread | None = None
        self._supervising = threading.Lock()
        self._stale_error = getattr(sys, "last_value", None)
        self._at_exit: util.Finalize | None = None

    @property
    def state(self) -> State:
        return self._job.state

    # On the caller's thread

    def run(self, join: bool, daemon: bool) -> None:
        job = self._job
        relayed = [each for each in _RELAYED if signal.getsignal(each) != signal.SIG_IGN]
        with self._attending() as caller:
            self._loop.post(Joining(join))
            with job.preparing():
                job.place(Placed())
                self._loop.open()
                job.jobs_socket.open(Facts(command_line()))
                job.launch(relayed)
                self._thread = background("supervisor", self._supervise)
            join = join or self._thread is None or len(job.state.ranks) < job.state.rules.nprocs
            if join or caller.deferred or caller.raised:
                self._wait()
            else:  # this runs before multiprocessing joins or terminates its children
                self._at_exit = util.Finalize(None, self._join_at_exit, (daemon,), exitpriority=100)
        if join:
            self.raise_unless_success()

    def join(self, joined: int, timeout: float | None, grace_period: float | None) -> None:
        """Wait until more than `joined` ranks have ended. After a failure, wait for them all."""

        def ended() -> int:
            return sum(not rank.alive for rank in self.state.ranks)

        with self._attending() as caller:
            self._loop.post(Joining(True, grace_period))
            self._wait(lambda: ended() > joined or self.state.stop, timeout)
            state = self.state
            ending = state.stop or state.failed_at is not None or ended() == len(state.ranks)
            if ending or caller.deferred or caller.raised:
                self._wait()
            else:
                self._loop.post(Joining(False))
        if self.outcome and self._at_exit:
            self._at_exit.cancel()

    def raise_unless_success(self) -> None:
        assert self.outcome is not None
        error = self._job.error or torch_errors.error_for(self.outcome, self.state)
        if self.outcome.survivors:
            raise LeakError(last_screen.leak_text(self.outcome)) from error
        if error:
            raise error

    def results(self) -> list[object]:
        ends = (rank.ended for rank in self.state.ranks)
        return [pickle.loads(end.result) if end and end.result else None for end in ends]

    def _wait(self, done: Callable[[], object] | None = None, timeout: float | None = None) -> None:
        """Wait until the job is over, or `done`."""
        if self._thread is None:  # the launch did not get that far
            self._supervise()
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with self._changed:
            while not (self.outcome or (done and done())) and time.monotonic() < deadline:
                # A signal that another thread takes wakes nobody.
                self._changed.wait(min(deadline - time.monotonic(), 0.5))
        if self.outcome and self._thread:
            self._thread.join()

    @contextmanager
    def _attending(self) -> Iterator[CallerSignals]:
        """An exception in the caller, such as an alarm's, gets out only when the job is gone."""
        with CallerSignals(self._job, self._loop) as caller:
            try:
                yield caller
            except BaseException:
                self._loop.post(Halt("caller"))
                self._wait()
                raise
        caller.take_effect()

    def _join_at_exit(self, daemon: bool) -> None:
        new_error = getattr(sys, "last_value", None) is not self._stale_error
        crashed = own_end.failed or (new_error and not hasattr(sys, "ps1"))
        if daemon or crashed or isinstance(sys.exc_info()[1], Exception | KeyboardInterrupt):
            self._loop.post(Halt("caller"))
        with suppress(KeyboardInterrupt):
            self.join(len(self.state.ranks), None, None)
        # Nobody is left to raise to.
        if self.outcome and self.outcome.cause.kind in ("failure", "timeout", "hang"):
            last_screen.show_cause(self.outcome, self._console)
            self._console.flush()

    # On the supervisor's thread

    def _supervise(self) -> None:
        if not self._supervising.acquire(blocking=False):
            return
        outcome = Outcome()
        try:
            outcome = self._job.finish().outcome
            self._loop.close()
            self._report(outcome)
        except BaseException as error:
            self._job.error = self._job.error or error
        with suppress(Exception):  # the caller must be woken
            self._job.jobs_socket.close(outcome)
        with self._changed:
            self.outcome = outcome
            self._changed.notify_all()

    def _report(self, outcome: Outcome) -> None:
        if self._marker:
            remove_semaphores(self._marker)
        path = self.state.rules.settings.report
        json_file.write(path, outcome, self._job.milestones, self._console)
        self._tell(outcome)
        self._console.flush()

    def _tell(self, outcome: Outcome) -> None:
        last_screen.show_aftermath(outcome, self._console)
        first = outcome.failures[0] if outcome.cause.kind == "failure" else None
        # The exception will not tell of these.
        hidden = first and (first.end in ("signalled", "hung") or self._job.error)
        is_untold = outcome.cause.kind != "hang" and last_screen.stuck_errors(outcome)
        was_asked = outcome.cause.kind == "signal" and outcome.cause.text
        if (
            hidden
            or is_untold
            or was_asked
            or outcome.early_exit
            or outcome.cause.kind == "internal"
        ):
            last_screen.show_cause(outcome, self._console)
        else:
            last_screen.show_latecomers(outcome, self._console)

    # As the job's front end

    def start_rank(self, spec: Spec, rank: RankProcess) -> Started:
        self._marker = spec.marker
        return self.spawner.start(self._place(spec), rank)

    def on_action(self, action: Action) -> None:
        torch_errors.warn(action, self.state, self._console)

    def on_turn(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def spares(self, process: Process) -> bool:
        """A rank's shared-memory manager must stay while the caller holds tensors through it."""
        if not is_shm_manager(process):
            return False
        maps = read(os.getpid(), "maps").splitlines()
        return any(b"/dev/shm/torch_" in line and b"(deleted)" not in line for line in maps)
