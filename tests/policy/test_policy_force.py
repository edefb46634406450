"""The policy alone: which groups are cut, and the round that precedes an abort of NCCL."""

from signal import SIGINT

import pytest

from nccl_spawn._nodes import wire
from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._policy.state import NodeView, Peer
from nccl_spawn._protocol import messages as m
from nccl_spawn._protocol.abort_mark import Mark
from nccl_spawn._protocol.groups import UNCOUNTED
from nccl_spawn._protocol.sightings import Operation, Sighting

from story import BOOM, GLOO, NCCL, Story, busy, exits, hears, progress, says

CTRL_C = (0, e.Signalled(SIGINT))
SAVES = GLOO._replace(name="1")
READY = [says(0, rank, m.Ready(1)) for rank in (0, 1)]
GONE_FROM_0 = [says(0, 0, m.Raised()), progress(0.1, 0, 4, left=True)]
STUCK_IN_1 = [*READY, CTRL_C, hears(1, SIGINT), *GONE_FROM_0, *busy(1, 5, 1, 12)]


def gloo(at, rank, steps, saves=0, **facts):
    return says(at, rank, m.Progress({GLOO: steps, SAVES: saves}, **facts))


def saving(at, rank, steps, saves=0, **facts):
    return gloo(at, rank, steps, saves, used=frozenset([SAVES]), **facts)


def cuts(story):
    return [(at, set(cut.groups), cut.strays) for at, cut in story.told(1, m.Cut).items()]


def rests(at, rank, name, peer=None):
    operation = Operation(GLOO, name, 1, peer=peer, needs="all" if peer is None else "peer")
    counts, messages = {GLOO: int(peer is None)}, {(GLOO, name, peer): 1}
    sighting = Sighting(rank, counts, messages, (), (operation,), (), (0,), True)
    facts = {"waiting": True, "inside": frozenset([GLOO]), "rests_in": sighting}
    return [says(0, rank, m.Raised()), gloo(at, rank, 1, **facts)]


@pytest.mark.parametrize(("name", "first_cut"), [("all_reduce", 3), ("barrier", 27)])
def test_clean_ups_that_wait_for_each_other_in_gloo_are_cut_after_abort_after(name, first_cut):
    assert cuts(Story([CTRL_C, *rests(1, 0, "barrier"), *rests(2, 1, name)]))[0][0] == first_cut


def test_they_are_not_cut_while_another_rank_works():
    """A message that Ctrl-C has kept out of the ledger makes equal barriers look different."""
    events = [CTRL_C, *rests(1, 0, "barrier"), *rests(1, 1, "all_reduce"), says(0, 2, m.Raised())]
    assert cuts(Story([*events, gloo(1, 2, 0), gloo(9, 2, 0, left=True)], nprocs=3))[0][0] == 10


def test_a_rank_that_only_waits_for_such_ranks_is_spared():
    cycle = [*rests(1, 0, "recv", 2), *rests(1, 2, "recv", 0)]
    story = Story([CTRL_C, *cycle, *rests(1, 1, "recv", 0)], nprocs=3)
    assert [min(story.told(rank, m.Cut)) for rank in range(3)] == [2, 27, 2]


IN_A_CALL = {"waiting": True, "inside": frozenset([GLOO])}
CLEANS_UP = [says(0, 0, m.Raised()), gloo(0.1, 0, 0, interrupted={GLOO: 0})]
HAS_A_HANDLER = [says(0, 0, m.Handlers(frozenset([SIGINT]))), gloo(0.1, 0, 0, waiting=True)]


def first_cut_of_deaf_rank(events, call):
    deaf = [*READY, CTRL_C, hears(1, SIGINT), gloo(0.1, 1, 1, call=call, **IN_A_CALL)]
    return cuts(Story([*deaf, *events]))[0][0]


@pytest.mark.parametrize(
    ("peer", "call", "at"),
    [
        (CLEANS_UP, "barrier", 29),
        (CLEANS_UP, "all_reduce", 1),
        (HAS_A_HANDLER, "all_reduce", 29),
        ([hears(0, SIGINT), gloo(0.1, 0, 0, waiting=True)], "barrier", 1),
    ],
)
def test_a_deaf_rank_is_left_to_wait_for_a_peer_that_may_yet_come(peer, call, at):
    assert first_cut_of_deaf_rank(peer, call) == at


@pytest.mark.parametrize(
    ("peer", "steps", "at"), [(HAS_A_HANDLER, 1, 29), (HAS_A_HANDLER, 0, 1), (CLEANS_UP, 1, 1)]
)
def test_so_is_one_in_native_code_if_it_is_ahead_of_a_peer_that_is_still_in_step(peer, steps, at):
    deaf = [*READY, CTRL_C, hears(1, SIGINT), gloo(0.1, 1, steps, waiting=True)]
    assert cuts(Story([*deaf, *peer]))[0][0] == at


def test_a_peer_that_has_already_come_to_that_native_call_is_not_awaited():
    trio = GLOO._replace(size=3)
    waits = [says(0.1, rank, m.Progress({trio: 1}, waiting=True)) for rank in (0, 1)]
    absent = [says(0, 2, m.Raised()), says(0.1, 2, m.Progress({trio: 0}, interrupted={trio: 0}))]
    events = [*READY, HAS_A_HANDLER[0], CTRL_C, hears(1, SIGINT), *waits, *absent]
    assert cuts(Story(events, nprocs=3))[0][0] == 1


@pytest.mark.parametrize(
    "then", [gloo(5, 0, 0, left=True), gloo(5, 0, 1, **IN_A_CALL), exits(5, 0, 1)]
)
def test_that_wait_ends_when_the_peer_leaves_blocks_or_dies(then):
    assert first_cut_of_deaf_rank([*CLEANS_UP, then], "barrier") == pytest.approx(5.5, abs=0.1)


@pytest.mark.parametrize("leaves", [False, True])
def test_that_wait_ends_when_a_third_member_has_gone(leaves):
    trio = GLOO._replace(size=3)
    at_work = m.Progress({trio: 0}, interrupted={trio: 0})
    waits = m.Progress({trio: 1}, waiting=True, inside=frozenset([trio]), call="barrier")
    peers = [says(0.1, rank, each) for rank in (0, 2) for each in (m.Raised(), at_work)]
    gone = says(5, 2, at_work._replace(left=True)) if leaves else exits(5, 2, 1)
    story = Story([*READY, CTRL_C, hears(1, SIGINT), says(0.1, 1, waits), *peers, gone], nprocs=3)
    assert cuts(story)[0][0] == pytest.approx(5.5, abs=0.1)


def test_the_group_that_a_deaf_rank_is_in_goes_first_and_the_rest_half_a_second_later():
    story = Story([CTRL_C, gloo(0.1, 1, 5, waiting=True, inside=frozenset([GLOO]))])
    assert cuts(story) == [(1, {GLOO}, False), (1.5, {SAVES}, True)]
    assert story.times(a.Kill(1)) == [4.5]


def test_while_a_thread_of_another_rank_works_its_group_stays_and_nobody_is_killed():
    raised = {"interrupted": {GLOO: 4}}
    peer = [saving(0.1, 0, 4, threads=True, **raised), gloo(12, 0, 4, 1, **raised)]
    story = Story([CTRL_C, says(0, 0, m.Raised()), *peer, gloo(0.1, 1, 5, 1, waiting=True)])
    assert cuts(story) == [(1, {GLOO}, False), (12.45, {SAVES}, True)]
    assert story.times(a.Kill(1)) == [pytest.approx(15.5, abs=0.06)]


@pytest.mark.parametrize(("works", "last"), [(True, {GLOO}), (False, {GLOO, SAVES})])
def test_at_the_end_of_the_grace_a_group_is_cut_only_if_all_its_threads_wait(works, last):
    raised = [says(0, rank, m.Raised()) for rank in (0, 1)]
    story = Story([CTRL_C, *raised, saving(0.1, 0, 4, threads=works), saving(0.1, 1, 4, 1)])
    assert cuts(story) == [(29, last, not works)]


@pytest.mark.parametrize(("until", "cut_at"), [(5, 6), (25, 10)])
def test_nothing_is_cut_while_a_rank_computes_for_a_third_of_the_grace(until, cut_at):
    computes = [gloo(0.1, 0, 4, waiting=True, works=True), gloo(until, 0, 4, waiting=True)]
    story = Story([CTRL_C, *computes, gloo(0.1, 1, 5, waiting=True, inside=frozenset([GLOO]))])
    assert cuts(story)[0][0] == pytest.approx(cut_at, abs=0.06)


@pytest.mark.parametrize(("count", "waiting", "at"), [(4, True, 6), (5, False, 6), (5, True, 1)])
def test_an_abort_waits_for_a_clean_up_unless_that_is_behind_a_stuck_collective(count, waiting, at):
    saves = progress(0.1, 0, count, waiting=waiting, busy=True, works=True)
    absent = [says(0, 2, m.Raised()), progress(0.1, 2, 4, left=True)]
    events = [*READY, CTRL_C, hears(1, SIGINT), says(0, 0, m.Raised()), *absent, saves]
    story = Story([*events, progress(5, 0, count), *busy(1, 5, 1, 12)], nprocs=3)
    assert min(story.told(1, m.Announce)) == pytest.approx(at, abs=0.06)


def test_an_nccl_group_that_a_thread_uses_holds_up_the_abort():
    used = frozenset([NCCL._replace(name="1")])
    events = [progress(0.2, 0, 4, left=True, used=used, threads=True), progress(9, 0, 4, left=True)]
    assert list(Story([*STUCK_IN_1, *events]).told(1, m.Announce)) == [9]


def test_every_rank_is_marked_before_any_aborts():
    story = Story(STUCK_IN_1, 2)
    kinds = a.SetMark | a.Nudge | a.Tell
    why = m.Why("deaf", 1)
    assert [each for at, each in story.actions if at >= 1 and isinstance(each, kinds)][:8] == [
        a.SetMark(Mark(1, 0)),
        *(a.Tell(rank, m.Announce()) for rank in (0, 1)),
        a.SetMark(Mark(1, 1)),
        *map(a.Nudge, (0, 1)),
        *(a.Tell(rank, m.Abort(why)) for rank in (0, 1)),
    ]


@pytest.mark.parametrize(("answer", "begins"), [(4, 4), (99, 11)])
def test_a_silent_rank_is_waited_for_up_to_a_third_of_the_grace(answer, begins):
    story = Story([*STUCK_IN_1, says(answer, 0, m.Marked(1, False))], silent=[0])
    assert list(story.told(1, m.Abort)) == [begins]
    assert story.times(a.Kill(1))[0] > begins + 3


def test_a_silent_deaf_rank_is_killed_only_after_its_peers_have_aborted():
    events = [
        *READY,
        CTRL_C,
        hears(0, SIGINT),
        hears(1, SIGINT),
        exits(0, 2, 1),
        *busy(1, 5, 1, 12),
    ]
    story = Story(events, nprocs=3, silent=[0])
    assert next(iter(story.told(1, m.Abort))) < story.times(a.Kill(0))[0] < 8


def test_another_node_is_marked_first_too():
    marked = (3, e.NodeSaid(1, NodeView(SIGINT, round=1, why=m.Why("deaf", 1), marked=1)))
    story = Story([*STUCK_IN_1, marked], nodes=2)
    assert (
        min(at for at, each in story.actions if isinstance(each, a.Share) and each.view.round) == 1
    )
    assert list(story.told(1, m.Abort)) == [3]


def test_a_slow_abort_has_until_its_kernels_have_ended():
    story = Story([*STUCK_IN_1, *busy(1, 5, 12, 100), progress(10, 1, 5, waiting=True)])
    assert 12.9 <= story.times(a.Kill(1))[0] <= 14


def test_a_peer_without_a_count_strands_nobody():
    raised = [says(0, rank, m.Raised()) for rank in (0, 1)]
    story = Story([CTRL_C, *raised, progress(0, 0, UNCOUNTED, left=True), *busy(1, 5, 1, 9)], 20)
    assert story.told(1, m.Announce) == {}


@pytest.mark.parametrize(("recovers", "status"), [(True, 0), (False, 1)])
def test_an_abort_with_no_stop_is_a_failure_unless_the_rank_recovers(recovers, status):
    events = [
        *READY,
        says(0, 1, m.Teardown(True)),
        says(0, 1, m.Unwinding(BOOM)),
        *busy(1, 5, 1, 9),
    ]
    events += [says(1, 1, m.WantsAbort()), *[says(2, 1, m.Unwinding(None))] * recovers]
    assert Story([*events, exits(3, 0), exits(3, 1)]).outcome.exit_status == status


def test_what_a_node_says_of_its_groups_and_its_round_arrives_whole():
    groups = frozenset([GLOO]), frozenset([SAVES, NCCL])
    report = m.Progress({GLOO: 1}, True, {NCCL: 2}, True, True, "a.py:1", *groups, True, "barrier")
    view = NodeView(2, True, (Peer(True, report, True),), 7, None, 3, m.Why("deaf", 4), 2)
    assert wire.decode(wire.encode(e.NodeSaid(1, view))) == e.NodeSaid(1, view)
