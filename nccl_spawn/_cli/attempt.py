"""One attempt of the command line's job on this node."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING

from .._policy.outcome import Outcome
from .._policy.state import Joining, State, Stop
from .._protocol.messages import Spec
from .._report.console import Console
from .._supervisor import variables
from .._supervisor.job import Hooks, Job
from .._supervisor.rank_process import Seat, Started
from .._system import terminal
from .._system.process import entry_code
from .children import Children
from .logs import Output
from .plan import Plan

if TYPE_CHECKING:
    from .._nodes.nodes import Nodes
    from .preloader import Preloader


class Attempt(Hooks):
    def __init__(
        self,
        plan: Plan,
        world: variables.World,
        environment: Mapping[str, str],
        output: Output,
        console: Console,
        children: Children,
        preloader: "Preloader | None",
        nodes: "Nodes | None",
        started: float,
    ) -> None:
        self._plan, self._world, self._environment = plan, world, environment
        self._output, self._children = output, children
        self._preloader, self._nodes = preloader, nodes
        watchdogs = plan.python is not None
        self.job = Job(
            plan.settings, plan.nprocs, console, self, watchdogs=watchdogs, started=started
        )

    def run(self) -> Outcome:
        job = self.job
        job.post(Joining(True))
        if self._nodes:
            self._nodes.attach(job)
        # Our own handlers get the terminal's signals, so the relay is only for Ctrl-Z.
        job.launch(self._place, self._start, () if terminal.has_terminal() else None)
        self._output.start()
        job.wait()
        self._output.close()
        self._children.reap()  # orphans that the sweep ended
        assert job.outcome is not None
        for index, rank in enumerate(job.outcome.ranks):
            self._output.add_to_log(index, rank.traceback)
        return job.outcome

    def _place(self, spec: Spec) -> Spec:
        if error_file := self._output.path(spec.local_rank, "error.json"):
            spec = spec._replace(environment={"TORCHELASTIC_ERROR_FILE": error_file})
        return variables.place(spec, self._world)

    def _start(self, seat: Seat) -> Started:
        plan, spec = self._plan, seat.spec
        with ExitStack() as opened:

            def keep(fd: int) -> int:
                opened.callback(os.close, fd)
                return fd

            readable = terminal.owns_terminal() or not os.isatty(0)
            streams = [0 if readable else keep(os.open(os.devnull, os.O_RDONLY))]
            streams += [keep(self._output.open(spec, stream)) for stream in (1, 2)]
            fds = [seat.rank_fd, self.job.board.fd, seat.dump_fd]
            if self._preloader:
                return self._preloader.fork(spec, fds + streams)
            environment = {**self._environment, **spec.environment}
            if plan.python is None:
                return self._children.start(plan.script.argv, environment, spec.marker, streams)
            seat.channel.send((spec, plan.script))
            argv = [plan.python, "-u", "-c", entry_code("_rank.script"), *map(str, fds)]
            return self._children.start(
                argv + plan.script.argv, environment, spec.marker, streams, fds
            )

    # Hooks

    def on_stop(self, stop: Stop) -> None:
        self._output.stopping = True

    def on_tick(self, state: State) -> None:
        if self._children.adopts:
            self._children.reap()
        if self._nodes:
            self._nodes.share(state)

    def agree(self, highest_count: int) -> int | None:
        return self._nodes.agree(highest_count) if self._nodes else highest_count
