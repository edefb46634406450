"""The watch for hangs, as lists of events."""

from signal import SIGTERM

from nccl_spawn._nodes import wire
from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._policy.state import NodeView
from nccl_spawn._policy.step import patience
from nccl_spawn._policy.waits.hangs import STALL_AFTER
from nccl_spawn._policy.waits.verdicts import Standing
from nccl_spawn._protocol import messages as m
from nccl_spawn._protocol.sightings import Operation, Sighting

from story import GLOO, Story, exits, obeys, ready, says


def receiving(rank, where="train.py:3"):
    recv = Operation(GLOO, "recv", 1, peer=1 - rank, needs="peer")
    messages = {(GLOO, "recv", 1 - rank): 1}
    return Sighting(rank, {GLOO: 0}, messages, (), (recv,), (), (0,), True, where)


def blocks(at, rank, wait_number=1, where="train.py:3"):
    return says(at, rank, m.Pulse(2, wait_number, 2, where))


def answers(at, rank, wait_number=1, signs=()):
    return says(at, rank, m.Seen(receiving(rank), wait_number, signs))


def deadlock(at, ranks=(0, 1), wait_number=1):
    events = [blocks(at, rank, wait_number) for rank in ranks]
    return events + [answers(at + t, rank, wait_number) for t in (0.1, 1) for rank in ranks]


def shown(story, occasion):
    found = ((at, each) for at, each in story.actions if isinstance(each, a.Show))
    return {at: each for at, each in found if each.occasion == occasion}


def test_no_rank_is_looked_at_while_one_runs():
    story = Story([*ready(0, 1), blocks(2, 0)])
    assert not story.told(0, m.Look) and not story.told(1, m.Look)


def test_a_job_with_no_group_lets_the_supervisor_sleep_and_one_that_moves_lets_it_nap():
    assert patience(Story([says(0, 0, m.Ready(1))], seconds=2).state, 2) is None
    story = Story([*ready(0, 1), says(1, 0, m.Pulse())], seconds=3.4)
    assert patience(story.state, 3.4) > 2


def test_a_deadlock_is_told_once_and_stops_nothing():
    story = Story([*ready(0, 1), *deadlock(2)], seconds=STALL_AFTER + 10)
    [(at, show)] = shown(story, "deadlock").items()
    assert at < 3.6 and show.hang.is_deadlock
    assert len(story.of_kind(a.Show)) == 1
    assert not story.state.stop


def test_an_answer_that_has_changed_proves_nothing():
    moving = [answers(t, 1, signs=(t,)) for t in range(3, 30, 3)]
    story = Story([*ready(0, 1), *deadlock(2, [0]), blocks(2, 1), *moving])
    assert len(story.told(1, m.Look)) > 5
    assert not story.of_kind(a.Show)


def test_an_answer_from_an_earlier_wait_proves_nothing():
    story = Story([*ready(0, 1), *deadlock(2, [0]), blocks(4, 0, wait_number=2), *deadlock(5, [1])])
    assert not story.of_kind(a.Show)


def test_the_hang_timeout_counts_from_the_last_operation_of_any_rank_but_no_freeze():
    events = [*ready(0, 1), says(2, 0, m.Pulse(2)), says(7, 1, m.Pulse(2)), (9, e.Frozen(3))]
    story = Story(events, hang_timeout=10)
    [begun] = story.of_kind(a.Begin)
    assert begun.stop.reason == "hang" and 15 <= begun.stop.at < 15.6


def test_the_hang_timeout_waits_for_the_first_group_and_for_every_node():
    assert not Story([says(0, 0, m.Ready(1))], hang_timeout=1).state.stop
    story = Story([*ready(0, 1), (20, e.NodeSaid(1, NodeView(idle=True)))], nodes=2, hang_timeout=1)
    assert 20 <= story.state.stop.at < 22


def test_a_stall_is_told_once_for_each_place_and_signals_no_rank():
    events = ready(0, 1)
    for turn, where in enumerate(["train.py:3", "train.py:3", "train.py:9"]):
        began = 2 + turn * (STALL_AFTER + 10)
        stack = m.Stack((), receiving(0, where))
        events += [blocks(began, 0, turn + 1, where), says(began + STALL_AFTER - 1.9, 0, stack)]
    story = Story(events, seconds=3 * STALL_AFTER + 40)
    stalls = shown(story, "stall")
    assert [each.hang.waits[0].where for each in stalls.values()] == ["train.py:3", "train.py:9"]
    assert STALL_AFTER <= min(stalls) < STALL_AFTER + 2
    assert not story.of_kind(a.Dump | a.Send | a.Nudge)
    assert not any(each.by_signal for each in story.of_kind(a.AskWorkers))


def test_node_zero_judges_all_nodes_and_its_verdict_crosses_the_wire():
    view = NodeView(standings=(Standing(1, m.Seen(receiving(1), 1), 3.0),))
    assert wire.decode(wire.encode(e.NodeSaid(1, view))) == e.NodeSaid(1, view)
    story = Story([*ready(0), *deadlock(2, [0]), (9, e.NodeSaid(1, view))], nprocs=1, nodes=2)
    assert list(shown(story, "deadlock")) and min(shown(story, "deadlock")) > 9
    news = e.NodeSaid(0, story.of_kind(a.Share)[-1].view)
    assert [wait.awaited for wait in news.view.deadlock.waits] == [(1,), (0,)]
    assert wire.decode(wire.encode(news)) == news


def test_a_groups_timeout_is_the_cause_although_its_echo_comes_first():
    def fails(at, rank, text):
        failure = m.Failure(at, 1, f"RuntimeError: {text}", text, communication=True)
        return [says(at, rank, m.Ended(failure)), exits(at + 0.5, rank, 1)]

    late = [says(2.1, 2, m.Found((m.Frame("train.py", 9, "prepare"),))), *obeys(2.2, 2, SIGTERM)]
    ends = [*fails(2, 0, "Connection closed by peer"), *fails(2.01, 1, "Timed out waiting"), *late]
    outcome = Story([*ready(0, 1, 2), *ends], nprocs=3).outcome
    assert (outcome.cause.rank, outcome.failures[0].rank) == (2, 1)
