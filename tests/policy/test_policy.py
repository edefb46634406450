"""The policy alone: who is killed and when, and how long the rest of the tree has."""

from signal import SIGINT, SIGTERM, SIGURG

import pytest

from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._policy.state import NodeView
from nccl_spawn._protocol import messages as m
from nccl_spawn._system.sweep import Leftover

from story import (
    BOOM,
    NCCL,
    Story,
    exits,
    finishes,
    hears,
    leaves,
    obeys,
    ready,
    says,
    waits,
    works,
)

CTRL_C, STOP = (0, e.Signalled(SIGINT)), (0, e.Signalled(SIGTERM))
HEARD = hears(0, SIGTERM)
HANDLER = says(0, 0, m.Handlers(frozenset([SIGTERM])))
UPLOAD = Leftover(7, "upload")
DONE = [*finishes(1, 0), *finishes(1, 1)]


def about(seconds):
    """A rank is asked for its stack before it is killed, and these never answer."""
    return [pytest.approx(seconds + 0.25, abs=0.26)]


KILLS = {
    "in native code": ([HEARD, works(0.1, 0, blocked=0)], 4),
    "holds the GIL": ([HEARD], 4),
    "cannot be heard": ([says(0, 0, m.Audible(False))], 4),
    "has taken the signal": ([HEARD, says(3, 0, m.Taken(SIGTERM, True))], 30),
    "has a handler": ([HANDLER, HEARD], 30),
    "has a native handler": ([], 30),
    "had a handler": (
        [HANDLER, says(1, 0, m.Taken(SIGTERM, False)), says(1, 0, m.Handlers(frozenset()))],
        30,
    ),
    "calls should_stop()": ([HEARD, says(0, 0, m.Cooperates())], 30),
    "is in a save": ([HEARD, works(0.1, 0, blocked=0, saving=True)], 30),
    "is in a wait": ([HEARD, waits(0.1, 0)], 30),
    "has work on the GPU": ([HEARD, works(0.1, 0, blocked=0, busy=True)], 30),
}


@pytest.mark.parametrize(("events", "at"), KILLS.values(), ids=KILLS)
def test_only_a_rank_that_torch_would_have_lost_already_is_killed_early(events, at):
    story = Story([*ready(0, 1), says(0, 1, m.Cooperates()), STOP, works(0.1, 1), *events])
    assert story.killed(0) == about(at)
    assert story.of_kind(a.Kill)[0] == a.Kill(0, with_group=at == 30)


def test_ctrl_c_is_no_fatal_signal():
    assert Story([*ready(0), CTRL_C, hears(0, SIGINT)], nprocs=1).killed(0) == about(30)


def test_a_rank_that_is_freed_in_vain_is_killed_as_long_after_that():
    events = [*ready(0, 1), STOP, HEARD, waits(0.1, 0), exits(5, 1, -9)]
    assert Story(events).killed(0) == about(9)


def test_repeats_of_ctrl_c_within_half_a_second_or_by_another_route_count_as_one():
    again = [(0.4, e.Signalled(SIGINT)), (0.8, e.Signalled(SIGINT, "relay"))]
    assert Story([CTRL_C, *again, (2, e.Signalled(SIGINT))]).killed(1) == [2]


@pytest.mark.parametrize(
    ("events", "ends", "swept_at"),
    [
        (DONE, 9, 9),
        (DONE, 99, 31),
        ([STOP, *obeys(5, 0, SIGTERM), *obeys(5, 1, SIGTERM)], 99, 30),
        ([*DONE, (5, e.Signalled(SIGINT)), (6, e.Signalled(SIGINT))], 99, 6),
        ([*DONE, (5, e.StopAsked(at_once=True))], 99, 5),
    ],
    ids=["ends", "a success", "a stop", "a second Ctrl-C", "stop --kill"],
)
def test_what_outlives_the_ranks_has_the_rest_of_the_grace(events, ends, swept_at):
    story = Story(events, rest={UPLOAD: ends})
    assert story.swept_at == pytest.approx(swept_at, abs=0.16)
    assert [each.processes for each in story.of_kind(a.Notice) if each.processes] == [(UPLOAD,)]


def test_a_job_that_leaves_nothing_and_a_marked_test_do_not_wait():
    assert Story(DONE).swept_at == 1
    assert Story(DONE, rest={UPLOAD: 99}, waits_for_the_rest=False).swept_at == 1


def test_a_rank_with_nccl_stays_until_its_peer_has_aborted():
    holding = [leaves(0, 0, key=NCCL), says(0.2, 0, m.Holding(nccl=True, store=False))]
    events = [*ready(0, 1), CTRL_C, *holding, waits(0.1, 1, key=NCCL), says(1.5, 1, m.Aborted())]
    assert Story(events, 3).times(a.Tell(0, m.Release())) == [1.5]


@pytest.mark.parametrize(
    ("peer", "at"), [([says(9, 1, m.Teardown(True, final=True))], 9), ([], 27)]
)
def test_in_a_stop_the_stores_host_stays_while_a_peer_may_use_it(peer, at):
    host = [says(0.1, 0, m.Teardown(True, final=True)), says(0.2, 0, m.Holding(False, store=True))]
    assert Story([CTRL_C, *host, *peer]).times(a.Tell(0, m.Release())) == [at]


def test_the_grace_of_a_normal_end_counts_only_while_no_rank_works():
    inside, outside = m.Teardown(True), m.Teardown(False)
    events = [says(0, 0, inside), says(5, 1, inside), says(6, 1, outside), says(20, 1, inside)]
    story = Story(events, shutdown_timeout=2)
    assert story.killed(0) == story.killed(1) == [22]


def test_work_on_another_node_holds_that_grace_too():
    events = [says(0, 0, m.Teardown(True)), exits(0, 1), (9, e.NodeSaid(1, NodeView(closing=True)))]
    assert Story(events, nodes=2, shutdown_timeout=2).killed(0) == [11]


def test_a_rank_that_works_on_in_a_handler_is_told_to_raise_before_the_deadline():
    handling = [says(0, 1, m.Unwinding(BOOM)), says(0, 1, m.Taken(SIGINT, True)), *ready(1)]
    assert Story([CTRL_C, *handling]).times(a.Tell(1, m.Late())) == [27]
    # After a peer's failure it is most likely the cause, and must stay that.
    assert Story([exits(0, 0, 1), handling[0], *ready(1)]).times(a.Tell(1, m.Late())) == []


@pytest.mark.parametrize(
    ("error", "ends_at", "noted"),
    [(BOOM, 28, True), (BOOM, 2, False), (BOOM._replace(communication=True), 28, False)],
)
def test_only_a_handler_that_we_cut_short_is_noted(error, ends_at, noted):
    handling = [says(0, 1, m.Unwinding(error)), says(0, 1, m.Taken(SIGINT, True)), *ready(1)]
    story = Story([CTRL_C, *handling, *obeys(1, 0, SIGINT), *obeys(ends_at, 1, SIGINT)])
    expected = ("was interrupted while it handled ValueError: boom",) if noted else ()
    assert story.outcome.ranks[1].notes == expected


def test_frozen_time_counts_towards_neither_the_grace_nor_the_timeout():
    frozen = (2, e.Frozen(10))
    assert Story([CTRL_C, frozen], 50).killed(1) == [40]
    story = Story([frozen], timeout=5)
    assert story.times(a.Send(0, SIGTERM)) == [15.05]


def test_a_flood_of_requests_for_stacks_delays_no_stop():
    silent = [says(0, rank, m.Ready(1)) for rank in (0, 1)]
    flood = [(t / 100, e.Signalled(SIGURG)) for t in range(1000)]
    story = Story([*silent, *flood, (1, e.Signalled(SIGTERM)), says(1.05, 1, m.Heard(SIGTERM))])
    assert story.times(a.Send(1, SIGTERM)) == [1]
    assert 5 <= story.killed(1)[0] <= 5.5
    assert story.times(a.Tell(1, m.Inspect())) == [0]  # it still owes the first answer


def test_the_last_step_is_one_that_no_node_has_reached():
    news = [(1, e.NodeSaid(1, NodeView(SIGINT, steps=9))), (2, e.NodeSaid(2, NodeView(steps=3)))]
    story = Story([CTRL_C, *news], nodes=3, steps=7)
    assert [(at, each) for at, each in story.actions if isinstance(each, a.SetLastStep)] == [
        (2, a.SetLastStep(10))
    ]
    assert story.of_kind(a.Share)[-1].view.steps == 7


@pytest.mark.parametrize(("closed_at", "cause"), [(5, 1), (1, 0)])
def test_a_rank_that_was_already_exiting_is_not_taken_to_have_obeyed_the_stop(closed_at, cause):
    """Its sockets close before it is reaped. One that closed ours long ago may have called exec."""
    echo = [says(5.1, 0, m.Ended(BOOM._replace(at=5.1, communication=True))), exits(6, 0, 1)]
    story = Story([*ready(0, 1), says(closed_at, 1, m.Disconnected()), *echo, exits(5.4, 1, 3)])
    assert min(story.outcome.ranks, key=lambda each: each.blame).rank == cause
