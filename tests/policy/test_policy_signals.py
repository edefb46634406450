"""The policy alone: who gets a stop's signal, and when."""

from signal import SIGINT, SIGTERM, SIGUSR1

import pytest

from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._protocol import messages as m

from story import BOOM, Story, exits, finishes, says

STOP = (0, e.Signalled(SIGTERM))
HANDLER_IN_1 = says(0, 1, m.Handlers(frozenset([SIGTERM])))


def sent(events, **rules):
    story = Story(events, 9, **rules)
    return [(at, each.rank, each.to) for at, each in story.actions if isinstance(each, a.Send)]


@pytest.mark.parametrize(
    ("rules", "source", "to"),
    [
        ({"signals_groups": True}, "handler", "group"),
        ({}, "handler", "rank"),
        ({}, "relay", "group"),
    ],
    ids=["command line", "start", "start, from the terminal"],
)
def test_the_signal_goes_where_torchs_launcher_sends_it(rules, source, to):
    assert sent([(0, e.Signalled(SIGINT, source))], **rules) == [(0, 0, to), (0, 1, to)]


def test_a_terminals_signal_that_is_noticed_late_reaches_the_rest_of_each_group():
    events = [(0, e.Signalled(SIGINT)), (0.2, e.Signalled(SIGINT, "relay"))]
    assert sent(events, nprocs=1) == [(0, 0, "rank"), (0.2, 0, "rest of group")]


def test_all_ranks_get_it_at_once_and_those_with_a_handler_first():
    assert sent([HANDLER_IN_1, STOP]) == [(0.1, 1, "rank"), (0.1, 0, "rank")]


def test_a_scheduler_that_signals_a_rank_just_after_us_spares_it_our_copy():
    events = [HANDLER_IN_1, STOP, says(0.05, 1, m.Heard(SIGTERM))]
    assert sent(events) == [(0.1, 0, "rank")]


def test_a_rank_that_has_failed_meanwhile_still_gets_it():
    assert (0.1, 1, "rank") in sent([HANDLER_IN_1, STOP, says(0.05, 1, m.Ended(BOOM))])


def test_in_a_dead_ranks_group_those_with_a_handler_get_it():
    assert sent([exits(1, 0, -9)], signals_groups=True) == [
        (1, 0, "handlers in group"),
        (1, 1, "group"),
    ]


def test_the_rank_that_failed_first_is_left_to_exit_as_under_torchrun():
    events = [says(1, 0, m.Ended(BOOM)), exits(5, 0, 1)]
    assert sent(events, signals_groups=True) == [(1, 1, "group"), (5, 0, "handlers in group")]


def test_a_success_signals_nobody():
    assert sent([*finishes(1, 0), *finishes(1, 1)], signals_groups=True) == []


def test_a_signal_that_was_made_a_stop_is_sent_once():
    story = Story([(0, e.Signalled(SIGUSR1))], nprocs=1, extra_stops=frozenset([SIGUSR1]))
    assert story.of_kind(a.Send) == [a.Send(0, SIGUSR1)]
    assert story.outcome.exit_status == 128 + SIGUSR1


def test_the_steps_are_counted_before_the_signal_can_end_one():
    """Else a rank whose child it kills is told at its next call of should_stop() to go on."""
    kinds = [type(each) for _, each in Story([STOP], 1, signals_groups=True).actions]
    assert kinds.index(a.CountSteps) < kinds.index(a.Send)
