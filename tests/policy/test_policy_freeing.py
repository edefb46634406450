"""The policy alone: which waits are ended, and the round that precedes an abort of NCCL."""

from signal import SIGINT

import pytest

from nccl_spawn._nodes import wire
from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._policy.state import NodeView, Peer
from nccl_spawn._protocol import messages as m
from nccl_spawn._protocol.abort_mark import Mark
from nccl_spawn._protocol.groups import UNCOUNTED
from nccl_spawn._protocol.sightings import Sighting

from story import BOOM, GLOO, NCCL, Story, exits, hears, leaves, ready, says, waiting, waits, works

CTRL_C = (0, e.Signalled(SIGINT))
TRIO, NCCL_TRIO, SAVES = GLOO._replace(size=3), NCCL._replace(size=3), GLOO._replace(name="1")
STUCK_IN_1 = [leaves(0, 0, key=NCCL), waits(0, 1, key=NCCL)]
LATE = 27


def stop(events, nprocs=2, unaware=(), **options):
    ranks = range(nprocs)
    taken = [hears(r, SIGINT) if r in unaware else says(0, r, m.Raised()) for r in ranks]
    return Story([*ready(*ranks), CTRL_C, *taken, *events], nprocs=nprocs, **options)


def cuts(story, rank=1):
    return [(at, set(cut.groups), cut.why.reason) for at, cut in story.told(rank, m.Cut).items()]


def announced(story):
    return list(story.told(1, m.Announce))


@pytest.mark.parametrize("name", ["all_reduce", "barrier"])
@pytest.mark.parametrize("unaware", [(), (1,)])
def test_a_wait_for_a_peer_that_still_runs_lasts_until_the_last_tenth(name, unaware):
    story = stop([works(0, 0), waits(0, 1, name)], unaware=unaware)
    assert cuts(story) == [(LATE, {GLOO}, "grace")]


@pytest.mark.parametrize("then", [leaves(5, 0), exits(5, 0, -9)], ids=["leaves", "dies"])
def test_it_ends_once_that_peer_is_gone(then):
    assert cuts(stop([works(0, 0), waits(0, 1), then]))[0] == (5, {GLOO}, "stranded")


def test_a_peer_that_did_its_part_before_it_left_strands_nobody():
    assert cuts(stop([leaves(0, 0, 1), waits(0, 1)])) == [(LATE, {GLOO}, "grace")]


def test_nor_does_a_peer_without_a_count():
    assert announced(stop([leaves(0, 0, UNCOUNTED, NCCL), waits(0, 1, key=NCCL)])) == [LATE]


def test_nor_does_a_third_rank_that_the_wait_does_not_need():
    sent = leaves(0, 2, key=TRIO, messages={(TRIO, "send", 1): 1})
    story = stop([works(0, 0, key=TRIO), waits(0, 1, "recv", key=TRIO, peer=0), sent], 3)
    assert cuts(story) == [(LATE, {TRIO}, "grace")]


@pytest.mark.parametrize(("blocked", "at"), [(0, 6), (2, 4), (60, 1)])
def test_abort_after_is_the_least_time_in_the_wait_even_before_the_stop(blocked, at):
    story = stop([leaves(0, 0), waits(1, 1, blocked=blocked)], abort_after=5)
    assert cuts(story)[0][0] == at


@pytest.mark.parametrize(("name", "at"), [("all_reduce", 3), ("barrier", LATE)])
def test_ranks_that_wait_for_each_other_are_freed(name, at):
    assert cuts(stop([waits(1, 0, "barrier"), waits(2, 1, name)]))[0][0] == at


def test_an_old_report_proves_no_cycle():
    """Rank 0's all_reduce may have ended with rank 1's native one, as it has had no turn since."""
    later = waiting(1, "barrier", 2)._replace(native=((GLOO, 0, 1),))
    events = [waits(1, 0), says(1, 1, m.Progress(later, blocked=0, in_a_wait=True))]
    assert cuts(stop(events))[0][0] == 2
    assert cuts(stop(events, starved=[0]))[0][0] == LATE


def test_but_not_while_a_thread_of_theirs_may_yet_make_an_operation():
    events = [
        waits(1, 0, "barrier", threads="in groups"),
        waits(1, 1),
        waits(9, 0, "barrier", blocked=8),
    ]
    assert cuts(stop(events))[0] == (9, {GLOO}, "deadlocked")


def test_a_rank_that_only_waits_for_such_ranks_is_spared():
    events = [waits(1, r, "recv", key=TRIO, peer=p) for r, p in ((0, 2), (2, 0), (1, 0))]
    assert [cuts(stop(events, 3), rank)[0][0] for rank in range(3)] == [2, LATE, 2]


def test_in_a_cycle_the_rank_that_has_yet_to_take_the_signal_goes_first():
    """Its own clean-up may be what the other's waits for."""
    story = stop([waits(1, 0, "barrier"), waits(1, 1)], unaware=[1])
    assert [cuts(story, rank)[0][0] for rank in (0, 1)] == [LATE, 2]


def test_a_cycle_through_a_thread_is_proven_too():
    def both(rank, main, thread):
        one, other = waiting(rank, *main), waiting(rank, *thread)
        sighting = one._replace(
            counts={GLOO: 2}, operations=one.operations + other.operations, threads=((1,),)
        )
        return says(1, rank, m.Progress(sighting, blocked=0, in_a_wait=True, threads_blocked=0))

    story = stop([both(0, ("barrier", 1), ("gather", 2)), both(1, ("barrier", 2), ("gather", 1))])
    assert cuts(story)[0] == (2, {GLOO}, "deadlocked")


def test_only_the_group_of_that_wait_is_cut():
    sighting = waiting(1)._replace(counts={GLOO: 1, SAVES: 4})
    story = stop([leaves(0, 0), says(0, 1, m.Progress(sighting, blocked=0, in_a_wait=True))])
    assert cuts(story) == [(1, {GLOO}, "stranded")]


def test_a_rank_in_a_call_of_which_nothing_is_known_loses_all_its_groups_late():
    story = stop([exits(0, 0, -11), works(0, 1, 5, blocked=0)])
    assert story.told(1, m.Cut) == {LATE: m.Cut(frozenset([GLOO]), m.Why("grace", 1), True)}
    assert announced(story) == []


def test_nccl_is_not_aborted_under_a_rank_whose_work_can_still_end():
    pair = NCCL._replace(name="1")
    events = [leaves(0, 2, key=NCCL_TRIO), waits(0, 1, key=NCCL_TRIO)]
    events += [works(0, 0, 1, pair, busy=True, blocked=0), works(9, 0, 1, pair)]
    assert announced(stop(events, 3)) == [9]


def test_every_rank_is_marked_before_any_aborts():
    story = stop(STUCK_IN_1, seconds=2)
    kinds = a.SetMark | a.Nudge | a.Tell
    why = m.Why("stranded", 1)
    assert [each for at, each in story.actions if at >= 1 and isinstance(each, kinds)][:8] == [
        a.SetMark(Mark(1, 0)),
        *(a.Tell(rank, m.Announce()) for rank in (0, 1)),
        a.SetMark(Mark(1, 1)),
        *map(a.Nudge, (0, 1)),
        *(a.Tell(rank, m.Abort(why)) for rank in (0, 1)),
    ]


@pytest.mark.parametrize(("answer", "begins"), [(4, 4), (99, LATE)])
def test_a_silent_rank_is_waited_for_until_the_last_tenth(answer, begins):
    story = stop([*STUCK_IN_1, says(answer, 0, m.Marked(1, False))], silent=[0])
    assert list(story.told(1, m.Abort)) == [begins]


def test_a_rank_on_another_node_is_awaited_and_marked_like_any_other():
    pair = NCCL._replace(name="1")

    def view(at, gone, **facts):
        peers = tuple(Peer(r, Sighting(r, {pair: 0} if r == 2 else {}), gone) for r in (2, 3))
        return at, e.NodeSaid(1, NodeView(SIGINT, peers=peers, **facts))

    marked = {"round": 1, "why": m.Why("stranded", 1), "marked": 1}
    events = [waits(0, 1, key=pair), view(0, False), view(5, True), view(7, True, **marked)]
    story = stop(events, nodes=2)
    assert (announced(story), list(story.told(1, m.Abort))) == ([5], [7])


@pytest.mark.parametrize(("recovers", "status"), [(True, 0), (False, 1)])
def test_an_abort_with_no_stop_is_a_failure_unless_the_rank_recovers(recovers, status):
    events = [*ready(0, 1), says(0, 1, m.Teardown(True)), says(0, 1, m.Unwinding(BOOM))]
    events += [waits(0, 1, key=NCCL), *[says(2, 1, m.Unwinding(None))] * recovers]
    story = Story([*events, exits(3, 0), exits(3, 1)])
    assert (announced(story), story.outcome.exit_status) == ([1], status)


def test_what_a_node_says_of_its_ranks_and_its_round_arrives_whole():
    peer = Peer(1, waiting(1, "recv", peer=0)._replace(threads=((0,),)), True, True)
    view = NodeView(2, True, (peer,), 7, None, 3, m.Why("deadlocked", 4), 2)
    assert wire.decode(wire.encode(e.NodeSaid(1, view))) == e.NodeSaid(1, view)
