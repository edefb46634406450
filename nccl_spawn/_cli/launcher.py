"""The command line's job: attempts, one after another, and the exit status."""

import os
import signal
import time
from contextlib import ExitStack
from types import FrameType
from typing import TYPE_CHECKING

from .._policy.outcome import Cause, Outcome
from .._policy.state import Signalled, Tick
from .._report import json_file as report
from .._report import last_screen as summary
from .._report.console import Console, Outlet
from .._supervisor import variables
from .._supervisor.job import Job
from .._system import signals
from .._system.errors import LaunchError
from .._system.titles import command_line, set_title
from . import flags
from . import logs as output
from .attempt import Attempt
from .children import Children
from .plan import Plan, make_plan
from .preloader import Preloader

if TYPE_CHECKING:
    from .._nodes.nodes import Nodes
    from .._nodes.rendezvous import Cluster


class _Interrupted(BaseException):
    """A signal or the timeout came while no ranks were running."""


class Launcher:
    def __init__(self) -> None:
        self.console = Console()
        self._stdout = self.console if os.path.sameopenfile(1, 2) else Outlet(1)
        self._started = time.monotonic()
        self._timeout = float("inf")
        self._job: Job | None = None
        self._signal: Cause | None = None
        self._restarts = 0
        for signum in (*signals.STOPS, *signals.PASSED, signals.SHOW):
            if signal.getsignal(signum) != signal.SIG_IGN:
                signal.signal(signum, self._on_signal)

    def _on_signal(self, signum: int, frame: FrameType | None) -> None:
        if self._job.stops_on(signum) if self._job else signum in signals.STOPS:
            self._signal = self._signal or Cause("signal", time.time(), signum)
        if self._job:
            self._job.post(Tick() if signum == signal.SIGCHLD else Signalled(signum))

    def _interruption(self) -> Cause | None:
        late = time.monotonic() > self._started + self._timeout
        return self._signal or (Cause("timeout", time.time()) if late else None)

    def _check_interrupt(self) -> None:
        if self._interruption():
            raise _Interrupted

    def flush(self, patient: bool) -> None:
        """After a success, wait for a reader such as a pager as long as it takes."""
        for outlet in {self._stdout, self.console}:
            outlet.flush(lambda: not patient or self._interruption() is not None)

    def run(self, argv: list[str]) -> int:
        plan = make_plan(*flags.parse(argv), lambda text: self.console.say(f"warning: {text}"))
        self._timeout = plan.settings.timeout or float("inf")
        set_title("supervisor", command_line())
        try:
            with ExitStack() as resources:
                outcome = self._attempts(plan, resources)
        except _Interrupted:
            outcome = Outcome(tuple(filter(None, [self._interruption()])))
        except (LaunchError, OSError) as error:
            outcome = Outcome((Cause("launch", time.time(), text=str(error)),))
        self._stdout.flush()  # so that the cause comes last
        report.write(plan.settings.report, outcome, self.console, self._restarts)
        summary.show_aftermath(outcome, self.console)
        summary.show_cause(outcome, self.console)
        return outcome.exit_status

    def _attempts(self, plan: Plan, resources: ExitStack) -> Outcome:
        children = Children()
        environment = {**os.environ, **variables.defaults(plan.nprocs, os.environ)}
        folder = output.make_folder(plan.logs, plan.meeting.run_id, self.console)
        preloader: Preloader | None = None
        if plan.preload:
            preloader = Preloader(plan, environment, children, self._check_interrupt, resources)
        cluster: Cluster | None = None
        if plan.meeting.max_nodes > 1:
            from .._nodes import rendezvous as clustering

            cluster = clustering.Cluster(plan, self.console, self._check_interrupt)
            resources.callback(cluster.close)
        if children.adopts:
            signal.signal(signal.SIGCHLD, self._on_signal)
        number = 0
        while True:
            with ExitStack() as held:
                world, nodes = self._find_place(plan, cluster, held)
                self._restarts = world.restarts
                logs = folder and os.path.join(folder, f"attempt_{number}")
                streams = output.Output(plan.logs, logs, plan.role, (self._stdout, self.console))
                attempt = Attempt(
                    plan,
                    world,
                    environment,
                    streams,
                    self.console,
                    children,
                    preloader,
                    nodes,
                    self._started,
                )
                outcome = self._supervise(attempt, nodes)
            if not self._goes_on(plan, outcome):
                return outcome
            summary.show_aftermath(outcome, self.console)
            summary.show_cause(outcome, self.console)
            number += 1
            if outcome.cause.kind != "resize":
                self._restarts += 1
                self.console.say(f"restart {self._restarts} of {plan.max_restarts}")

    def _find_place(
        self, plan: Plan, cluster: "Cluster | None", held: ExitStack
    ) -> "tuple[variables.World, Nodes | None]":
        self._check_interrupt()
        if cluster:
            world, nodes = cluster.meet(self._restarts)
            held.callback(nodes.close)
            return world, nodes
        meeting = plan.meeting
        port = held.enter_context(variables.reserve_port(meeting.port)).getsockname()[1]
        address = meeting.host or meeting.local_address
        world = variables.World(
            address or variables.LOOPBACK, port, plan.nprocs, plan.nprocs, meeting.run_id
        )
        return world._replace(
            role=plan.role,
            restarts=self._restarts,
            max_restarts=plan.max_restarts,
            private=not address,
        ), None

    def _supervise(self, attempt: Attempt, nodes: "Nodes | None") -> Outcome:
        job = self._job = attempt.job
        if self._signal and self._signal.signum:  # it came before the job could be told
            job.post(Signalled(self._signal.signum))
        outcome = attempt.run()
        self._job = None
        self._started += job.paused_for
        if job.error and not isinstance(job.error, LaunchError):
            raise job.error
        if self._signal and not outcome.causes:  # it came during a failure's stop, or the sweep
            outcome = outcome._replace(causes=(self._signal,))
        return nodes.conclude(outcome, self._interruption) if nodes else outcome

    def _goes_on(self, plan: Plan, outcome: Outcome) -> bool:
        kinds = {cause.kind for cause in outcome.causes} | {outcome.cause.kind}
        if self._interruption() or outcome.survivors or kinds - {"failure", "lost", "resize"}:
            return False
        if "lost" in kinds and plan.meeting.backend == "static":
            return False  # nothing can take the lost node's place
        return outcome.cause.kind == "resize" or self._restarts < plan.max_restarts
