"""The job of one marked test."""

from collections.abc import Callable
from itertools import takewhile

from .._api.function_job import FunctionJob, private_world
from .._api.spawning import Spawner
from .._api.warm import Warm
from .._policy.outcome import Outcome, RankEnd
from .._protocol import settings
from .._protocol.pickled_calls import by_name
from .._report import last_screen, wording
from .._report.console import Console
from .marker import Asked
from .trials import Trial


class Transcript(Console):
    """Keeps what the job says: a test shows it only if no rank has a better account."""

    def __init__(self) -> None:
        super().__init__()
        self._said: list[Callable[[], str]] = []

    def say_later(self, make: Callable[[], str], alarm: bool = False) -> None:
        self._said.append(make)

    def submit(self, work: Callable[[], object], size: int = 0) -> None:
        """Leaves out the warnings that start() gives in torch's words."""

    def __str__(self) -> str:
        return wording.inert("\n".join(make() for make in self._said))


def _without_pytests_frames(rank: RankEnd) -> RankEnd:
    inside_out = takewhile(lambda frame: "/_pytest/" not in frame.file, reversed(rank.stack))
    return rank._replace(stack=tuple(inside_out)[::-1] or rank.stack)


class _TrialJob(FunctionJob):
    _waits_for_the_rest = False

    def _tell(self, outcome: Outcome) -> None:
        outcome = outcome._replace(ranks=tuple(map(_without_pytests_frames, outcome.ranks)))
        last_screen.show_aftermath(outcome, self._console)
        last_screen.show_cause(outcome, self._console)

    def raise_unless_success(self) -> None:
        assert self.outcome is not None
        if self._job.error or self.outcome.survivors:
            super().raise_unless_success()


def run_trial(trial: Trial, asked: Asked, warm: Warm) -> tuple[Outcome, Transcript]:
    given = settings.resolve(timeout=asked.timeout)
    given = given._replace(hang_timeout=given.hang_timeout or settings.FOR_EVER)
    spawner = Spawner((by_name("_pytest.rank.trial.main"), (trial,)), "spawn", False, True, warm)
    with private_world(asked.nprocs, {}) as place:
        job = _TrialJob(spawner, asked.nprocs, given, place, transcript := Transcript())
        job.run(join=True, daemon=False)
    assert job.outcome is not None
    return job.outcome, transcript
