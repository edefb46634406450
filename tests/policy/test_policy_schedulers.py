"""A scheduler's deadlines, as lists of events."""

from signal import SIGINT, SIGTERM, SIGUSR1

import pytest

from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._policy.state import Limits, Rules, State
from nccl_spawn._policy.step import step
from nccl_spawn._protocol import messages as m
from nccl_spawn._protocol.settings import Settings

from story import Story, finishes, raises, ready, says

SLURM = {"limits": Limits(10, 100), "has_grace": False, "requeues": True, "seconds": 120}
COOPERATE = [*ready(0, 1), says(0, 0, m.Cooperates()), says(0, 1, m.Cooperates())]
WARNED = [*COOPERATE, (2, e.Signalled(SIGUSR1)), says(2.2, 0, m.Taken(SIGUSR1, True))]


@pytest.mark.parametrize(
    ("events", "options", "killed_at"),
    [
        ([*COOPERATE, (2, e.Signalled(SIGTERM))], {}, 9),
        ([*COOPERATE, (2, e.Signalled(SIGTERM))], {"has_grace": True}, 32),
        ([*COOPERATE, (2, e.Signalled(SIGINT))], {}, 32),
        ([*COOPERATE, *raises(2, 1)], {}, 32),
        (WARNED, {}, 107),
        ([*WARNED, (20, e.Signalled(SIGTERM))], {}, 27),
    ],
)
def test_only_its_own_signals_have_its_deadlines(events, options, killed_at):
    [at] = Story(events, **{**SLURM, **options}).killed(0)
    assert killed_at <= at < killed_at + 1


@pytest.mark.parametrize(
    ("events", "requeues"),
    [
        (finishes(5, 1), True),
        (raises(5, 1), False),
        ([(4, e.Signalled(SIGTERM)), *finishes(5, 1)], False),
        ([(4, e.StopAsked()), *finishes(5, 1)], False),
    ],
)
def test_a_warning_requeues_only_after_a_clean_end(events, requeues):
    story = Story([*WARNED, *events, *finishes(6, 0)], **SLURM)
    assert story.finish.requeues == requeues
    assert sum(each.signum == SIGUSR1 for each in story.of_kind(a.Send)) == 2


def test_what_outlives_the_warned_ranks_does_not_have_until_the_jobs_end():
    events, rest = [*WARNED, *finishes(5, 0), *finishes(5, 1)], {a.Leftover(9, "server"): 1000}
    assert Story(events, rest=rest, **SLURM).swept_at == 35


def test_one_that_comes_while_the_nodes_meet_requeues_too():
    state, _ = step(State(Rules(Settings(), 2, requeues=True), 0), e.Signalled(SIGUSR1), 1)
    for event in (e.Tick(), e.Cleared(), e.Tick()):
        state, actions = step(state, event, 2)
    assert actions[-1].requeues
