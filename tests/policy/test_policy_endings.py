"""The policy alone: the cause, the blame, and whether the job starts again."""

from signal import SIGINT, SIGKILL, SIGTERM, SIGURG

import pytest

from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._policy.outcome import Blame, Cause, RankEnd
from nccl_spawn._protocol import messages as m
from nccl_spawn._system.sweep import Leftover

from story import Story, exits, finishes, node_ends, obeys, raises, says

DONE = [*finishes(1, 0), *finishes(1, 1)]
FAILS = [*raises(1, 0), *obeys(1.2, 1, SIGTERM)]
STUCK = (Leftover(7, "stuck"),)


@pytest.mark.parametrize("at", [1, 1.5, 3.5])
def test_a_node_that_comes_when_the_work_is_done_does_not_make_it_run_again(at):
    story = Story([*DONE, (at, e.NodeWaits()), node_ends(4)], nodes=2, sweep=2)
    assert (story.outcome.cause.kind, story.finish.again) == ("success", None)


def test_a_node_that_comes_during_the_work_does_and_that_is_no_restart():
    story = Story([(1, e.NodeWaits()), *obeys(2, 0, SIGTERM), *obeys(2, 1, SIGTERM)])
    assert (story.finish.again, story.state.restarts) == ("resize", 0)


@pytest.mark.parametrize("heard_first", [True, False])
def test_sigterm_to_a_rank_whose_finally_raises_is_a_stop_by_sigterm(heard_first):
    """All of it can be read in one batch, well after it happened."""
    heard = [says(1, 0, m.Heard(SIGTERM))] * heard_first
    taken = [says(1, 0, m.Taken(SIGTERM, ours=True)), says(1, 0, m.Raised(0.5))]
    failed = [says(1, 0, m.Ended(m.Failure(0.6, 1, "OSError", "Traceback"))), exits(1, 0, 1)]
    outcome = Story([*heard, *taken, *failed, *obeys(2, 1, SIGTERM)]).outcome
    assert (outcome.exit_status, outcome.cause.rank) == (143, 0)
    assert outcome.ranks[0].blame == Blame.AFTER_STOP


def test_a_failure_before_the_signal_stays_the_cause():
    outcome = Story([*FAILS, (1.1, e.Signalled(SIGTERM))]).outcome
    assert (outcome.exit_status, outcome.cause.kind) == (1, "failure")


def test_a_rank_that_handles_sigterm_and_then_dies_of_it_is_no_success():
    handled = [says(0, 0, m.Handlers(frozenset([SIGTERM]))), says(1, 0, m.Heard(SIGTERM))]
    outcome = Story([*handled, exits(1, 0, -SIGTERM), *obeys(2, 1, SIGTERM)]).outcome
    assert outcome.exit_status == 143


def test_a_second_ctrl_c_ends_the_wait_for_other_nodes():
    once = [*DONE, (3, e.Signalled(SIGINT))]
    patient = Story(once, 60, nodes=2)
    assert (patient.finished_at, patient.of_kind(a.Notice)) == (53, [a.Notice({}, (1,))])
    story = Story([*once, (4, e.Signalled(SIGINT))], nodes=2)
    assert (story.finished_at, story.outcome.exit_status) == (4, 130)


@pytest.mark.parametrize("end", [[exits(5, 0, -SIGKILL)], finishes(5, 0)])
def test_a_stack_that_was_only_asked_for_is_not_the_place_of_death(end):
    stack = m.Stack((m.Frame("train.py", 3, "early"),))
    asked = [says(0, 0, m.Ready(1)), (1, e.Signalled(SIGURG)), says(1.1, 0, stack)]
    story = Story([*asked, *end, *obeys(6, 1, SIGTERM)])
    assert story.of_kind(a.Show)[0].views[0].stack == stack
    assert story.outcome.ranks[0].stack == ()


def test_the_stack_from_just_before_our_kill_is():
    stack = m.Stack((m.Frame("train.py", 3, "stuck"),))
    events = [says(0, 0, m.Ready(1)), (0, e.Signalled(SIGTERM)), *obeys(1, 1, SIGTERM)]
    events.append(says(0.05, 0, m.Heard(SIGTERM)))
    story = Story([*events, says(4.1, 0, stack), exits(4.5, 0, -SIGKILL)])
    assert story.outcome.ranks[0][2:3] + story.outcome.ranks[0].stack == ("killed", *stack.frames)


def test_a_failure_is_restarted_as_often_as_allowed():
    assert Story(FAILS).finish.again is None
    story = Story(FAILS, max_restarts=1)
    assert (story.finish.again, story.state.restarts, story.state.ranks) == ("restart", 1, ())


@pytest.mark.parametrize(
    "event", [e.Signalled(SIGTERM), e.Halt("internal", "bug"), e.Halt("launch", "no")]
)
def test_what_comes_during_the_sweep_can_rule_out_the_restart(event):
    assert Story([*FAILS, (2, event)], max_restarts=1, sweep=2).finish.again is None


def test_so_can_the_timeout():
    assert Story(FAILS, max_restarts=1, sweep=2, timeout=2).finish.again is None


def test_survivors_on_one_node_rule_out_the_restart_on_all():
    options = {"nodes": 2, "max_restarts": 1}
    assert Story([*FAILS, node_ends(2)], **options).finish.again == "restart"
    here = Story([*FAILS, node_ends(2)], survivors=STUCK, **options)
    assert here.finish.again is None
    assert here.of_kind(a.Share)[-1].view.end.survivors == STUCK
    there = Story([*FAILS, node_ends(2, survivors=STUCK)], **options)
    assert (there.finish.again, there.outcome.nodes_with_survivors) == (None, (1,))


@pytest.mark.parametrize("replaceable", [True, False])
def test_a_lost_node_is_restarted_without_only_where_it_can_be_replaced(replaceable):
    events = [(1, e.NodeLost(1, 1, "is gone")), *obeys(2, 0, SIGTERM), *obeys(2, 1, SIGTERM)]
    story = Story(events, nodes=2, max_restarts=1, replaces_lost_nodes=replaceable)
    assert story.outcome.cause.kind == "lost"
    assert story.finish.again == ("restart" if replaceable else None)


def test_the_earliest_failure_of_any_node_is_the_cause():
    theirs = RankEnd(10, 1, "exited", 7, Blame.OWN, at=0.5)
    outcome = Story([*FAILS, node_ends(2, stop=SIGTERM, ranks=(theirs,))], nodes=2).outcome
    assert (outcome.cause.rank, outcome.exit_status) == (10, 7)


def test_our_own_fault_is_no_success_on_any_node():
    here = Story([*DONE, (1.5, e.Halt("internal", "bug"))], sweep=1).outcome
    there = Story([*DONE, node_ends(2, causes=(Cause("internal", text="bug"),))], nodes=2).outcome
    assert [(each.cause.kind, each.exit_status) for each in (here, there)] == [("internal", 1)] * 2


def test_an_exit_with_no_result_fails_only_where_one_is_needed():
    events = [exits(1, 0), *finishes(1, 1)]
    assert Story(events).outcome.exit_status == 0
    assert Story(events, needs_results=True).outcome.cause[::3] == ("failure", 0)
