"""The policy, for trainers that are not the process which we set up."""

from signal import SIGINT, SIGTERM, SIGUSR1

import pytest

from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._protocol import messages as m
from nccl_spawn._system.sweep import Leftover

from story import Story, exits, says

TRAINER = e.Heirs((Leftover(7, "python train.py"),))
NOBODY = e.Heirs(())
STOP = (0, e.Signalled(SIGTERM))
SHELL_DIES = [exits(0.2, 0, -SIGTERM), (0.3, TRAINER)]


def behind_a_shell(*events):
    return Story(events, nprocs=1, watchdogs=False, passes_down=True)


def test_the_sweep_waits_for_a_trainer_that_outlives_its_shell():
    story = behind_a_shell(STOP, *SHELL_DIES, (9, NOBODY))
    assert story.of_kind(a.PassDown) == [a.PassDown(0, SIGTERM)] * 2
    assert (story.swept_at, story.outcome.exit_status) == (9, 143)
    assert [each.heirs for each in story.of_kind(a.Notice)] == [TRAINER.alive]


def test_but_not_past_the_grace_or_a_second_ctrl_c():
    assert behind_a_shell(STOP, *SHELL_DIES).swept_at == 30
    twice = [(at, e.Signalled(SIGINT)) for at in (0, 5)]
    assert behind_a_shell(*twice, *SHELL_DIES).swept_at == 5


def test_a_shell_that_died_of_the_signal_first_still_has_it_passed_down():
    story = behind_a_shell(exits(1, 0, -SIGTERM), (3, TRAINER), (9, NOBODY))
    assert (story.of_kind(a.PassDown), story.swept_at) == ([a.PassDown(0, SIGTERM)], 9)


def test_a_good_end_passes_nothing_down():
    story = behind_a_shell(exits(1, 0))
    assert (story.of_kind(a.PassDown), story.swept_at) == ([], 1)


@pytest.mark.parametrize(
    ("events", "killed_at"),
    [
        ([], 30),
        ([says(0.1, 0, m.Heard(SIGTERM))], 4),
        ([says(0, 0, m.Audible(False))], 4),
    ],
    ids=["native handler", "heard, but blocked", "cannot be heard"],
)
def test_a_signal_that_python_never_saw_went_to_a_native_handler(events, killed_at):
    story = Story([says(0, 0, m.Ready(1)), STOP, *events], nprocs=1)
    assert story.times(a.Kill(0)) == [pytest.approx(killed_at, abs=0.5)]  # stacks come first


def test_a_handler_that_has_run_keeps_the_grace_after_the_default_is_restored():
    handled = [m.Heard(SIGTERM), m.Taken(SIGTERM, False), m.Handlers(frozenset())]
    events = [says(0, 0, m.Ready(1)), says(0, 0, m.Handlers(frozenset([SIGTERM]))), STOP]
    story = Story([*events, *(says(0.2, 0, each) for each in handled)], nprocs=1)
    assert story.times(a.Tell(0, m.Abort())) == [27]


def test_a_signal_that_was_made_a_stop_is_sent_once_and_has_the_whole_grace():
    story = Story([(0, e.Signalled(SIGUSR1))], nprocs=1, extra_stops=frozenset([SIGUSR1]))
    assert story.of_kind(a.Send) == [a.Send(0, SIGUSR1)]
    assert (story.times(a.Kill(0)), story.outcome.exit_status) == ([30], 128 + SIGUSR1)
