"""The policy alone: who is signalled, aborted and killed, and when."""

from signal import SIGINT, SIGTERM, SIGURG

import pytest

from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._policy.state import NodeView
from nccl_spawn._protocol import messages as m

from story import BOOM, GLOO, NCCL, STEP, Story, busy, exits, hears, obeys, progress, says


def freed_and_killed(story):
    return list(story.told(1, m.Cut)), story.times(a.Kill(1))


def aborts(story):
    """An abort follows its announcement by a tick."""
    announced, aborted = (list(story.told(1, kind)) for kind in (m.Announce, m.Abort))
    assert aborted == pytest.approx([at + STEP for at in announced])
    return announced


CTRL_C = (0, e.Signalled(SIGINT))
OWN_HANDLER = says(0, 1, m.Handlers(frozenset([SIGINT])))
RAISED_IN_0 = says(0, 0, m.Raised())
NEW_GROUP = "_new_process_group_helper"
BLOCKED = says(0.1, 1, m.Progress({}, waiting=True))


def test_a_deaf_rank_is_cut_off_and_then_killed():
    assert freed_and_killed(Story([CTRL_C, BLOCKED])) == ([1], [4])


def test_a_deaf_rank_with_a_silent_watchdog_is_only_killed():
    assert freed_and_killed(Story([CTRL_C])) == ([], [4])


def test_a_rank_that_has_taken_the_signal_gets_the_whole_grace():
    assert freed_and_killed(Story([CTRL_C, says(0.5, 1, m.Taken(SIGINT, True))])) == ([27], [30])


def test_nccl_work_may_drain_for_a_third_of_the_grace():
    story = Story([CTRL_C, hears(1, SIGINT), *busy(1, 5, 1, 150), says(10.2, 1, m.Aborted())])
    assert aborts(story) == [10]
    assert story.times(a.Kill(1)) == [pytest.approx(14, abs=0.2)]


def test_a_rank_whose_work_has_just_drained_gets_time_to_take_the_signal():
    drained = progress(3, 1, 5, waiting=True)
    story = Story(
        [CTRL_C, hears(1, SIGINT), *busy(1, 5, 1, 30), drained, says(3.5, 1, m.Raised())], 20
    )
    assert (aborts(story), story.told(1, m.Cut)) == ([], {})


def test_a_stranded_rank_is_aborted_although_it_has_its_own_handler():
    left = progress(5, 0, 4, left=True)
    assert aborts(Story([OWN_HANDLER, CTRL_C, RAISED_IN_0, left, *busy(1, 5, 1, 99)])) == [6]


def test_ranks_interrupted_at_the_same_collective_may_save_together():
    events = [CTRL_C, RAISED_IN_0, says(0, 1, m.Raised()), says(0, 1, m.Ready(1))]
    events += [progress(1, 0, 4, interrupted={NCCL: 4})]
    events += [progress(1, 1, 5, interrupted={NCCL: 4}, waiting=True, busy=True)]
    assert aborts(Story(events)) == [29]


def test_a_long_native_save_beside_a_dead_peer_is_not_an_nccl_wait():
    saving = says(1, 1, m.Progress({NCCL: 5, GLOO: 5}, waiting=True))
    story = Story([OWN_HANDLER, says(0, 1, m.Ready(1)), CTRL_C, exits(0, 0, -11), saving])
    assert story.told(1, m.Cut)[2].groups == {GLOO}
    assert aborts(story) == []


def test_repeats_of_ctrl_c_within_half_a_second_or_by_another_route_count_as_one():
    again = [(0.4, e.Signalled(SIGINT)), (0.8, e.Signalled(SIGINT, "relay"))]
    assert Story([OWN_HANDLER, CTRL_C, *again, (2, e.Signalled(SIGINT))]).times(a.Kill(1)) == [2]


def test_a_scheduler_that_signals_the_rank_just_after_us_spares_it_our_copy():
    story = Story([OWN_HANDLER, CTRL_C, says(0.05, 1, m.Heard(SIGINT))], 1)
    assert (story.times(a.Send(0, SIGINT)), story.times(a.Send(1, SIGINT))) == ([0], [])


def test_a_rank_with_nccl_stays_until_its_peer_has_aborted():
    holding = [RAISED_IN_0, progress(0, 0, 4, left=True)]
    holding += [says(0.2, 0, m.Holding(nccl=True, store=False))]
    story = Story([CTRL_C, *holding, *busy(1, 5, 1, 15), says(1.5, 1, m.Aborted())], 3)
    assert story.times(a.Tell(0, m.Release())) == [1.5]


@pytest.mark.parametrize(
    ("peer", "at"),
    [
        ([says(0, 1, m.Raised()), says(9, 1, m.Teardown(True, final=True))], 9),
        ([says(0, 1, m.Raised())], 27),
        ([says(0, 1, m.Raised()), says(2, 1, m.Progress({}, waiting=True, call=NEW_GROUP))], 2),
        ([BLOCKED], 1),
    ],
    ids=["ends", "never ends", "makes a group", "is deaf"],
)
def test_in_a_stop_the_stores_host_stays_while_a_peer_may_use_it(peer, at):
    host = [RAISED_IN_0, says(0.1, 0, m.Teardown(True, final=True))]
    story = Story([CTRL_C, *host, says(0.2, 0, m.Holding(nccl=False, store=True)), *peer])
    assert story.times(a.Tell(0, m.Release())) == [pytest.approx(at, abs=0.06)]


def test_the_grace_of_a_normal_end_counts_only_while_no_rank_works():
    inside, outside = m.Teardown(True), m.Teardown(False)
    events = [says(0, 0, inside), says(5, 1, inside), says(6, 1, outside), says(20, 1, inside)]
    story = Story(events, shutdown_timeout=2)
    assert story.times(a.Kill(0)) == story.times(a.Kill(1)) == [22]


def test_work_on_another_node_holds_that_grace_too():
    events = [says(0, 0, m.Teardown(True)), exits(0, 1), (9, e.NodeSaid(1, NodeView(closing=True)))]
    assert Story(events, nodes=2, shutdown_timeout=2).times(a.Kill(0)) == [11]


def test_a_rank_that_works_on_in_a_handler_is_told_to_raise_before_the_deadline():
    handling = [says(0, 1, m.Unwinding(BOOM)), says(0, 1, m.Taken(SIGINT, True))]
    assert Story([CTRL_C, *handling]).times(a.Tell(1, m.Insist())) == [27]
    # After a peer's failure it is most likely the cause, and must stay that.
    assert Story([exits(0, 0, 1), handling[0]]).times(a.Tell(1, m.Insist())) == []


@pytest.mark.parametrize(
    ("error", "ends_at", "noted"),
    [(BOOM, 28, True), (BOOM, 2, False), (BOOM._replace(communication=True), 28, False)],
)
def test_only_a_handler_that_we_cut_short_is_noted(error, ends_at, noted):
    handling = [says(0, 1, m.Unwinding(error)), says(0, 1, m.Taken(SIGINT, True))]
    story = Story([CTRL_C, *handling, *obeys(1, 0, SIGINT), *obeys(ends_at, 1, SIGINT)])
    expected = ("was interrupted while it handled ValueError: boom",) if noted else ()
    assert story.outcome.ranks[1].notes == expected


def test_frozen_time_counts_towards_neither_the_grace_nor_the_timeout():
    frozen = (2, e.Frozen(10))
    assert freed_and_killed(Story([OWN_HANDLER, CTRL_C, frozen], 50)) == ([37], [40])
    story = Story([frozen], timeout=5)
    assert story.times(a.Send(0, SIGTERM)) == [15.05]


def test_a_flood_of_requests_for_stacks_delays_no_stop():
    silent = [says(0, rank, m.Ready(1)) for rank in (0, 1)]
    flood = [(t / 100, e.Signalled(SIGURG)) for t in range(1000)]
    story = Story([*silent, *flood, (1, e.Signalled(SIGTERM)), says(1.05, 1, m.Heard(SIGTERM))])
    assert story.times(a.Send(1, SIGTERM)) == [1]
    assert 5 <= story.times(a.Kill(1))[0] <= 5.5
    assert story.times(a.Tell(1, m.Inspect())) == [0]  # it still owes the first answer


def test_the_last_step_is_one_that_no_node_has_reached():
    news = [(1, e.NodeSaid(1, NodeView(SIGINT, steps=9))), (2, e.NodeSaid(2, NodeView(steps=3)))]
    story = Story([CTRL_C, *news], nodes=3, steps=7)
    assert [(at, each) for at, each in story.actions if isinstance(each, a.SetLastStep)] == [
        (2, a.SetLastStep(10))
    ]
    assert story.of_kind(a.Share)[-1].view.steps == 7
