"""The command line's job: its attempts, one after another, with the loop on the main thread."""

import os
from contextlib import ExitStack
from typing import TYPE_CHECKING

from .._policy.actions import Action, Begin, Finish, Share
from .._policy.events import Joining, Placed
from .._policy.state import Rules
from .._policy.stop.stops import is_interrupted
from .._protocol.messages import Spec
from .._report import json_file, last_screen, notices, wording
from .._report.answers import Facts
from .._report.console import Console, Writer
from .._supervisor import variables
from .._supervisor.job import Abandoned, Job
from .._supervisor.loop import Loop
from .._supervisor.rank_process import RankProcess, Started
from .._system import own_lines, terminal
from .._system.errors import UsageError
from .._system.process import Process
from .._system.signals import PASSED, STOPS
from . import clusters, logs
from .children import Children
from .plan import Plan
from .program import check_working_folder_for
from .starter import Starter

if TYPE_CHECKING:
    from .._nodes.links import Links
    from .._nodes.rendezvous import Rendezvous
    from .preloader import Preloader

_PAUSE = 0.01


class Launcher:
    def __init__(self, plan: Plan, loop: Loop, console: Console) -> None:
        self._plan, self._loop, self._console = plan, loop, console
        self._stdout = console if os.path.sameopenfile(1, 2) else Writer(1)
        defaults = {} if plan.wraps else variables.defaults(plan.nprocs, os.environ)
        self._environment = {**os.environ, **defaults}
        self._children = Children()
        self._log_folder: str | None = None
        self._preloader: Preloader | None = None
        self._rendezvous: Rendezvous | None = None
        # These two are there for one attempt.
        self._starter: Starter | None = None
        self._links: Links | None = None
        rules = Rules(
            plan.settings,
            plan.nprocs,
            watchdogs=plan.python is not None,
            signals_groups=not plan.wraps,
            wraps=plan.wraps,
            has_grace=plan.has_grace,
            limits=plan.limits,
            requeues=bool(plan.requeued),
            extra_stops=plan.extra_stops,
            max_restarts=plan.max_restarts,
            replaces_lost_nodes=plan.meeting.backend != "static",
            host=os.uname().nodename,
        )
        console.host = rules.host if plan.meeting.max_nodes > 1 else console.host
        self._job = Job(rules, loop, console, self)

    def run(self) -> int:
        """Return the exit status."""
        job, console = self._job, self._console
        self._loop.post(Joining(True))
        job.jobs_socket.open(Facts(tuple(self._plan.script.argv), is_command=True))
        earlier: list[dict[str, object]] = []
        with ExitStack() as lasting:
            while (finish := self._run_attempt(len(earlier), lasting)).again:
                self._show(finish)
                earlier.append(json_file.earlier_attempt(finish.outcome, job.milestones))
                if finish.again == "restart":
                    with console.muted(finish.is_spoken_for):
                        console.say(f"restart {job.state.restarts} of {self._plan.max_restarts}")
                        if finish.imports:
                            console.say(notices.preload_advice(self._plan.preload, finish.imports))
        if isinstance(job.error, UsageError) and not earlier:
            raise job.error
        outcome, paths = finish.outcome, [self._plan.settings.report]
        paths += [f"{self._log_folder}/report.json"] if console.log else []
        self._stdout.flush()  # so that the cause comes last
        for path in paths:
            json_file.write(path, outcome, job.milestones, console, job.state.restarts, earlier)
        self._show(finish)
        if finish.requeues and self._plan.requeued:
            from . import slurm

            console.flush()  # SLURM's SIGTERM follows
            slurm.requeue(self._plan.requeued, console.say)
        elif self._plan.requeued and outcome.cause.signum in PASSED and job.state.node == 0:
            console.say("the job is not requeued, since it was cancelled or has not ended cleanly")
        job.jobs_socket.close(outcome)
        for writer in {self._stdout, console}:
            writer.flush(lambda: outcome.exit_status != 0 or self._is_interrupted())
        return outcome.exit_status

    def _is_interrupted(self) -> bool:
        """After a success, only that ends the wait for a reader such as a pager."""
        self._job.turn(0)
        return is_interrupted(self._job.state)

    def _show(self, finish: Finish) -> None:
        outcome = finish.outcome
        last_screen.show_clean_up(outcome, self._console)
        with self._console.muted(finish.is_spoken_for):
            last_screen.show_echoes(outcome, self._console)
            last_screen.show_cause(outcome, self._console)

    def _run_attempt(self, number: int, lasting: ExitStack) -> Finish:
        job, plan = self._job, self._plan
        with ExitStack() as held:
            with job.preparing():
                check_working_folder_for(plan.python, plan.script)
                if number == 0:
                    self._prepare(lasting)
                elif self._preloader and (file := self._preloader.server.changed_file()):
                    self._console.say(f"{wording.printable(file)} has changed; preloading again")
                    self._preload()
                elif self._preloader and not self._preloader.server.is_alive:
                    self._preload()
                world = self._find_place(held)
                folder = self._log_folder and os.path.join(self._log_folder, f"attempt_{number}")
                writers = self._stdout, self._console
                streams = logs.RankStreams(plan.logs, folder, plan.role, writers)
                self._starter = Starter(
                    plan, world, self._environment, streams, self._children, self._preloader
                )
                try:
                    job.launch(self._relayed(), self._store_address(world))
                finally:
                    streams.start()
            finish = job.finish()
            starter, self._starter, self._links = self._starter, None, None
        if starter:
            starter.streams.close()
            for rank in finish.outcome.ranks:
                index = rank.rank - starter.world.first_rank
                if plan.python and 0 <= index < plan.nprocs and rank.end == "raised":
                    starter.streams.add_to_log(index, rank.traceback)
        self._children.reap()  # orphans that the sweep ended
        return finish

    def _relayed(self) -> tuple[int, ...] | None:
        """Our handlers get the terminal's signals. The relay is for Ctrl-Z, and tells a signal for
        our whole group from one for us alone, so that a wrapped command gets it in the same way."""
        return STOPS if self._plan.wraps else () if terminal.has_terminal() else None

    def _store_address(self, world: variables.World) -> tuple[str, int] | None:
        is_needless = self._plan.wraps or world.agent_store
        return None if is_needless else (variables.LOOPBACK * world.private, world.port)

    def _prepare(self, lasting: ExitStack) -> None:
        plan = self._plan
        self._log_folder = logs.make_folder(plan, self._console)
        cluster, address = plan.cluster, f"{plan.meeting.host}:{plan.meeting.port}"
        if cluster and cluster.launchers * plan.nprocs > 1:
            with self._console.muted(cluster.number > 0):
                self._console.say(clusters.choice(cluster, plan.nprocs, address))
        self._job.jobs_socket.facts = self._job.jobs_socket.facts._replace(
            log_folder=self._log_folder
        )
        if plan.preload:
            lasting.callback(self._end_preloader)
            self._preload()
        if plan.meeting.max_nodes > 1:
            from .._nodes.rendezvous import Rendezvous

            self._rendezvous = Rendezvous(plan.meeting, self._console, self._pause)
            lasting.callback(self._rendezvous.close)

    def _preload(self) -> None:
        from .preloader import Preloader

        self._end_preloader()
        self._preloader = Preloader(self._plan, self._children, self._job, self._loop)
        self._preloader.start(self._environment)

    def _end_preloader(self) -> None:
        preloader, self._preloader = self._preloader, None
        if preloader:
            preloader.close()

    def _pause(self, seconds: float = _PAUSE) -> None:
        self._job.turn(seconds)
        if self._job.state.stop:
            raise Abandoned

    def _find_place(self, held: ExitStack) -> variables.World:
        self._pause(0)
        plan, meeting, restarts = self._plan, self._plan.meeting, self._job.state.restarts
        if self._rendezvous is None:
            port = held.enter_context(variables.reserve_port(meeting.port)).getsockname()[1]
            address = meeting.host or meeting.local_address
            self._job.place(Placed(restarts=restarts))
            return variables.World(
                address or variables.LOOPBACK,
                port,
                plan.nprocs,
                plan.nprocs,
                meeting.run_id,
                role=plan.role,
                restarts=restarts,
                max_restarts=plan.max_restarts,
                private=not address,
                is_sruns=plan.nprocs == 1 and bool(plan.cluster) and clusters.is_in_a_step(),
            )
        from .._nodes.links import Links

        # A node speaks for another only if it will show the same timeout.
        step = plan.meeting.run_id * clusters.is_in_a_step()
        log = f"{own_lines.log_identity(step)} {plan.settings.timeout}"
        limits = plan.max_restarts, plan.settings.hang_timeout
        met = self._rendezvous.meet(plan.nprocs, plan.role, restarts, *limits, log)
        world = met.world._replace(task=plan.cluster and plan.cluster.task)
        is_sruns = plan.cluster and clusters.is_in_a_step() and world.size == world.nodes
        world = world._replace(is_sruns=bool(is_sruns))
        self._links = Links(world.node, world.nodes, met.endpoint, met.token, self._loop.post)
        held.callback(self._links.close)
        place = world.first_rank, world.node, world.nodes
        self._job.place(Placed(*place, world.restarts, world.size, met.speaker))
        if world.node == 0 and world.nodes < meeting.max_nodes:
            held.callback(self._rendezvous.watch_for_newcomers(self._loop.post))
        return world

    # As the job's front end

    def start_rank(self, spec: Spec, rank: RankProcess) -> Started:
        assert self._starter is not None
        return self._starter.start(spec, rank)

    def on_action(self, action: Action) -> None:
        if isinstance(action, Begin) and self._starter:
            self._starter.streams.stopping = True
        elif isinstance(action, Share) and self._links:
            self._links.share(action.view)

    def on_turn(self) -> None:
        if self._children.adopts:
            self._children.reap()

    def spares(self, process: Process) -> bool:
        return False
