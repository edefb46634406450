"""--preload: a fork server whose ranks are the supervisor's children."""

from collections.abc import Mapping, Sequence
from functools import partial

from .._policy.stop.stops import is_interrupted
from .._preload.fork_server import ForkServer, Interpreter
from .._preload.orders import ROOM
from .._protocol.messages import Spec
from .._protocol.pickled_calls import Deferred, by_name
from .._supervisor.job import Abandoned, Job
from .._supervisor.loop import Loop
from .._supervisor.rank_process import Started
from .._system.errors import UsageError
from .children import Children
from .plan import Plan


class Preloader:
    def __init__(self, plan: Plan, children: Children, job: Job, loop: Loop) -> None:
        self._plan, self._children, self._job, self._loop = plan, children, job, loop
        children.adopt_orphans()
        self.server = ForkServer(job.jobs_socket.label, self._keep_supervising)
        job.keep_guardian(self.server.guardian)

    def start(self, environment: Mapping[str, str]) -> None:
        plan, server = self._plan, self.server
        assert plan.python is not None
        roomy, before_exec = dict([*environment.items(), ROOM]), self._children.before_our_code
        server.start(
            Interpreter([plan.python, "-u"], roomy, [None] * 3, plan.script.argv, before_exec)
        )
        server.call("_preload.server.scripts.prepare", plan.script)
        server.preload(plan.preload)
        try:
            server.settle()
        except UsageError as error:
            raise UsageError(f"--preload is refused: {error}") from None

    def fork(self, spec: Spec, fds: Sequence[int], streams: Sequence[int]) -> Started:
        entry = Deferred(partial, by_name("_preload.server.scripts.enter"), spec, self._plan.script)
        numbered = dict(enumerate(streams))
        return self._children.adopt(lambda: self.server.fork(entry, fds, numbered, as_orphan=True))

    def close(self) -> None:
        self._loop.unwatch(self.server.guardian.fileno())
        self.server.close(patience=0)
        self._children.reap()

    def _keep_supervising(self) -> None:
        self._job.turn(0)
        if is_interrupted(self._job.state) or self._job.error:
            raise Abandoned
