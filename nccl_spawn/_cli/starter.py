"""Starts one rank of the command line: a script, any other command, or a fork of the preloader."""

import os
from collections.abc import Mapping
from contextlib import ExitStack
from typing import TYPE_CHECKING, NamedTuple

from .._protocol import door
from .._protocol.messages import Spec
from .._supervisor import variables
from .._supervisor.rank_process import RankProcess, Started
from .._system import terminal
from .._system.interpreter import entry_code
from . import numa
from .children import Children
from .logs import RankStreams
from .plan import Plan

if TYPE_CHECKING:
    from .preloader import Preloader


class Starter(NamedTuple):
    """Good for one attempt."""

    plan: Plan
    world: variables.World
    environment: Mapping[str, str]
    streams: RankStreams
    children: Children
    preloader: "Preloader | None"

    def start(self, spec: Spec, rank: RankProcess) -> Started:
        plan = self.plan
        if not plan.wraps:
            spec = variables.place(spec, self.world)
            spec.environment["TORCHELASTIC_ERROR_FILE"] = self._error_file(spec)
        if spec.local_rank == self.world.restarts == 0 and plan.max_restarts:
            spec = spec._replace(times_imports=True)
        if plan.own_devices:
            spec.environment.update(plan.own_devices[spec.local_rank])
        with ExitStack() as opened:
            if plan.cpus:
                opened.enter_context(numa.bound_to(plan.cpus[spec.local_rank]))

            def keep(fd: int) -> int:
                opened.callback(os.close, fd)
                return fd

            readable = terminal.owns_terminal() or not os.isatty(0)
            streams = [0 if readable else keep(os.open(os.devnull, os.O_RDONLY))]
            streams += [keep(self.streams.open(spec, stream)) for stream in (1, 2)]
            if self.preloader:
                return self.preloader.fork(spec, rank.fds, streams)
            environment = {**self.environment, **spec.environment}
            if plan.python is None:
                return self.children.start(plan.script.argv, environment, spec.marker, streams)
            del environment[door.VARIABLE]  # it needs no hook, and sets this for its children
            rank.channel.send((spec, plan.script))
            argv = [plan.python, "-u", "-c", entry_code("_rank.script"), *map(str, rank.fds)]
            return self.children.start(
                argv + plan.script.argv, environment, spec.marker, streams, rank.fds
            )

    def _error_file(self, spec: Spec) -> str:
        """Where `@record` writes. Empty, as torchrun's can be, if there is nowhere."""
        if logged := self.streams.path(spec.local_rank, "error.json"):
            return logged
        folder = spec.scratch_folder
        try:
            if spec.local_rank == 0:
                os.mkdir(folder, 0o700)
            elif os.lstat(folder).st_uid != os.geteuid():
                return ""
            os.mkdir(own := os.path.join(folder, str(spec.local_rank)))
        except OSError:
            return ""
        return os.path.join(own, "error.json")
