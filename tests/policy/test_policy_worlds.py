"""Ranks that we did not launch, as lists of events."""

from signal import SIGINT, SIGKILL, SIGTERM, SIGUSR1

import pytest

from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._policy.state import Death, NodeView, Use
from nccl_spawn._protocol import messages as m
from nccl_spawn._protocol.sightings import Sighting

from story import BOOM, GLOO, Story, exits, node_ends, waiting

SHELLS = {"watchdogs": False, "signals_groups": True}
WRAP = {"watchdogs": False, "wraps": True, "nprocs": 1}


def knocks(at, pid, seat, child=0, rendezvous="1", size=2, **facts):
    return at, e.Knocked(pid, m.Knock(child, seat, size, rendezvous), **facts)


def within(at, rank, *messages, world=1):
    return [(at, e.InWorld(world, e.Said(rank, each))) for each in messages]


def dies(at, rank, code=None, world=1):
    return at, e.InWorld(world, e.Exited(rank, Death(code)))


def two_ranks(children=(0, 0)):
    events = [knocks(1, 100 + seat, seat, child) for seat, child in enumerate(children)]
    return [*events, *(each for n in (0, 1) for each in within(1, n, m.Ready(1), m.Joined()))]


def in_worlds(story, kind):
    inner = ((at, each.action) for at, each in story.actions if isinstance(each, a.InWorld))
    return [(at, each) for at, each in inner if isinstance(each, kind)]


def seats(story):
    return [(each.pid, each.world) for each in story.of_kind(a.Admit)]


def test_groups_are_told_apart_by_their_rendezvous_and_by_a_seat_that_is_taken():
    events = [knocks(1, 1, 0), knocks(1, 2, 0, rendezvous="2"), knocks(2, 3, 0), knocks(3, 4, 1)]
    assert seats(Story(events, 4, **WRAP)) == [(1, 1), (2, 2), (3, 3), (4, 1)]


def test_one_that_died_on_its_way_in_leaves_its_seat_and_stops_nothing():
    events = [knocks(1, 1, 0), knocks(1, 2, 1, 1), *within(2, 1, m.Ended(BOOM)), dies(2, 1)]
    story = Story([*events, knocks(3, 3, 1, 1)], 4, **SHELLS)
    assert (seats(story)[-1], in_worlds(story, a.Begin)) == ((3, 1), [])


def test_a_group_below_a_rank_that_has_one_is_private():
    story = Story([*two_ranks(), knocks(2, 5, 0, rendezvous="2", ancestors=(100,))], 3, **WRAP)
    assert story.of_kind(a.Refuse) == [a.Refuse(5)]


def test_a_failure_under_another_launcher_stops_and_signals_nothing():
    story = Story([*two_ranks(), *within(2, 1, m.Ended(BOOM)), dies(2, 1)], **WRAP)
    assert not story.of_kind(a.Send) and not in_worlds(story, a.Send | a.Begin | a.Kill)


def test_its_signal_sets_a_deadline_only_for_a_rank_that_would_be_dead():
    handles = within(1, 0, m.Handlers(frozenset([SIGTERM])))
    signals = [*within(2, 0, m.Heard(SIGTERM)), *within(2, 1, m.Heard(SIGTERM))]
    story = Story([*two_ranks(), *handles, *signals], 60, **WRAP)
    assert [each for _, each in in_worlds(story, a.Kill)] == [a.Kill(1)]
    assert not story.of_kind(a.Send) and not in_worlds(story, a.Send)


def interrupted(at, rank):
    return within(at, rank, m.Heard(SIGINT), m.Taken(SIGINT, True), m.Raised(at))


def reports(at, rank, count=0, **facts):
    return within(at, rank, m.Progress(Sighting(rank, {GLOO: count}), **facts))


def blocks(rank, since, until, **facts):
    waits = m.Progress(waiting(rank), in_a_wait=True, **facts)
    beats = (tick / 4 for tick in range(4 * since, 4 * until))
    return [each for at in beats for each in within(at, rank, waits._replace(blocked=at - since))]


def test_a_sigint_to_a_blocked_rank_alone_waits_for_its_peer_which_may_be_saving():
    events = [*two_ranks((0, 1)), *within(2, 0, m.Heard(SIGINT)), *blocks(0, 2, 60)]
    story = Story([*events, *reports(2, 1)], 60, **SHELLS)
    assert {type(each.message) for _, each in in_worlds(story, a.Tell)} == {m.Whole, m.Watch}
    assert not story.of_kind(a.Send) and not in_worlds(story, a.Send | a.Kill)


def test_a_rank_that_has_ended_does_not_hold_on_for_a_peer_that_nobody_will_signal():
    ended = within(3, 0, m.Ended(interrupted=True), m.Holding(True, False))
    events = [*two_ranks((0, 1)), *interrupted(2, 0), *reports(2, 1, busy=True), *ended]
    told = in_worlds(Story(events, **SHELLS), a.Tell)
    assert [at for at, each in told if each.message == m.Release()] == [29]


def test_one_that_has_raised_is_freed_from_its_destroy_after_a_peers_sigint_too():
    drains = [*within(3, 1, m.Unwinding(BOOM), m.Teardown(True)), *blocks(1, 3, 40, busy=True)]
    told = in_worlds(Story([*two_ranks((0, 1)), *interrupted(2, 0), *drains], **SHELLS), a.Tell)
    assert min(at for at, each in told if each.message == m.Announce()) == 30


@pytest.mark.parametrize("before", [[], interrupted(2, 0)])
def test_ranks_that_all_hang_as_they_end_their_groups_have_the_grace(before):
    closing = [each for rank in (0, 1) for each in within(9, rank, m.Teardown(True))]
    story = Story([*two_ranks((0, 1)), *before, *closing], 45, **SHELLS)
    assert [(int(at), each.rank) for at, each in in_worlds(story, a.Kill)] == [(39, 0), (39, 1)]


def test_a_standstill_after_a_sigint_is_told():
    rest = [(at, e.InWorld(1, e.Measured({}, {100: Use(0)}))) for at in range(3, 20)]
    events = [*two_ranks((0, 1)), *within(2, 0, m.Heard(SIGINT)), *blocks(0, 2, 20), *rest]
    assert [each.occasion for _, each in in_worlds(Story(events, 20, **SHELLS), a.Show)] == [
        "standstill"
    ]
    steps = [each for at in range(3, 20) for each in reports(at, 1, count=at)]
    assert not in_worlds(Story([*events, *steps], 20, **SHELLS), a.Show)


def test_after_a_sigint_the_hang_timeout_counts_from_the_last_operation():
    steps = [each for at in range(3, 40) for each in reports(at, 0, count=min(at, 20))]
    story = Story([*two_ranks((0, 1)), *interrupted(2, 0), *steps], hang_timeout=10, **SHELLS)
    [at] = [at for at, each in story.actions if isinstance(each, a.Begin)]
    assert 30 <= at < 31


@pytest.mark.parametrize(
    ("stop", "copies", "again"),
    [((), [2.2, 5, 5.2], [5]), ([5], [5.1, 8], [5]), ([2.2], [2.3, 8], [])],
)
def test_a_later_sigint_is_raised_again_but_no_copy_of_one(stop, copies, again):
    heard = [each for at in copies for each in within(at, 0, m.Heard(SIGINT))]
    stops = [(at, e.Signalled(SIGINT)) for at in stop]
    story = Story([*two_ranks(), *interrupted(2, 0), *stops, *heard], 9, **WRAP)
    assert outlived(story) == again


def outlived(story):
    told = in_worlds(story, a.Tell)
    return sorted({at for at, each in told if isinstance(each.message, m.Outlived)})


def finds(at, *counts):
    """A SIGINT, for each rank that has a count of collectives."""
    return [
        each
        for rank, count in enumerate(counts)
        if count
        for each in (
            *reports(at - 0.5, rank, count),
            *interrupted(at, rank),
            *within(at + rank / 10, rank, m.Position(frozenset(), {GLOO: count})),
        )
    ]


@pytest.mark.parametrize(
    ("first", "second", "shifted"),
    [
        ((1, 1), (8, 9), {GLOO}),
        ((1, 2), (9, 9), {GLOO}),
        ((1, None), (None, 2), {GLOO}),
        ((None, 1), (9, 9), set()),
    ],
)
def test_ranks_that_either_of_two_signals_finds_out_of_step_are_told_so(first, second, shifted):
    story = Story([*two_ranks(), *finds(2, *first), *finds(5, *second)], 6, **WRAP)
    levels = [each.message for _, each in in_worlds(story, a.Tell) if type(each.message) is m.Level]
    assert (levels[-1].is_final, levels[-1].shifted) == (True, shifted)


def catches(at, *ranks):
    return [each for rank in ranks for each in within(at, rank, m.Caught())]


def ends_of_stops(story):
    told = in_worlds(story, a.Tell)
    return sorted({int(at) for at, each in told if getattr(each.message, "ends_the_stop", False)})


@pytest.mark.parametrize(
    ("counts", "later", "ends"),
    [
        ((1, 1), catches(3, 0, 1), [3]),
        ((1, 1), catches(3, 0), []),
        ((1, 2), catches(3, 0, 1), []),
        ((1, 2), [each for n in (0, 1) for each in within(4, n, m.Caught(True))], [4]),
        ((1, None), catches(3, 0), []),
        ((1, None), [*catches(3, 0), *reports(5, 0, count=2)], [5]),
        ((1, 1), [*within(2.3, 0, m.Cooperates()), *catches(3, 0, 1)], [3]),
        ((1, 1), [*within(2.5, 0, m.Teardown(True)), *catches(3, 0, 1)], []),
        ((1, 1), [*catches(3, 0, 1), *finds(6, 4, 4), *catches(8, 0, 1)], [3, 8]),
    ],
)
def test_the_stop_ends_when_the_ranks_have_caught_the_sigint_and_are_in_step(counts, later, ends):
    story = Story([*two_ranks(), *finds(2, *counts), *later], 9, **WRAP)
    assert (ends_of_stops(story), in_worlds(story, a.CountSteps)) == (ends, [])


@pytest.mark.parametrize(
    "events",
    [
        [*within(1, 0, m.Cooperates()), *within(2, 0, m.Heard(SIGINT), m.Taken(SIGINT, True))],
        [*interrupted(1.5, 0), *within(2, 0, m.Ended(interrupted=True))],
    ],
)
def test_should_stop_turns_true_if_a_rank_obeys_the_sigint(events):
    assert in_worlds(Story([*two_ranks(), *events], 3, **WRAP), a.CountSteps)[0][0] == 2


@pytest.mark.parametrize(("stops_ended", "begun"), [(0, [2]), (1, [2, 6])])
def test_another_nodes_word_of_a_stop_that_has_ended_begins_none(stops_ended, begun):
    def other(at, **view):
        return at, e.NodeSaid(1, NodeView(worlds={0: NodeView(SIGINT, **view)}))

    joins = [knocks(1, 100, 0), *within(1, 0, m.Ready(1), m.Joined())]
    views = other(2), other(4, has_gone_on=True), other(6, stops_ended=stops_ended)
    story = Story([*joins, *views], 7, nprocs=1, nodes=2, **SHELLS)
    assert (ends_of_stops(story), [at for at, _ in in_worlds(story, a.Begin)]) == ([4], begun)


def test_a_launchers_answer_to_a_rank_that_the_sigint_has_ended_cuts_no_clean_up():
    ends = [*within(3, 1, m.Ended(interrupted=True)), dies(3, 1), *within(4, 0, m.Heard(SIGTERM))]
    events = [*two_ranks(), *interrupted(2, 0), *interrupted(2, 1), *ends]
    last = [*within(9, 0, m.Ended(interrupted=True)), dies(9, 0), exits(10, 0, 1)]
    story = Story([*events, *last], **WRAP)
    assert (outlived(story), story.outcome.cause.signum) == ([], SIGINT)


def test_a_hidden_failure_signals_nobody_and_fails_the_job_at_its_end():
    fails = [*within(2, 1, m.Ended(BOOM._replace(at=2))), dies(2, 1, 1), exits(3, 1)]
    ends = [*reports(2, 0), *within(50, 0, m.Ended()), dies(50, 0), exits(100, 0)]
    story = Story([*two_ranks((0, 1)), *fails, *ends], 110, **SHELLS)
    assert not story.of_kind(a.Send) and not in_worlds(story, a.Send | a.Kill)
    assert (story.swept_at, story.outcome.exit_status, story.outcome.cause.rank) == (100, 1, 1)


@pytest.mark.parametrize(("signum", "status"), [(SIGTERM, 0), (SIGUSR1, 3)])
def test_the_wrappers_decide_where_every_ranks_handler_has_had_a_stop_signal(signum, status):
    said = (
        m.Handlers(frozenset([SIGTERM])),
        m.Heard(signum),
        m.Ended(m.Failure(2, 3, "exit code 3")),
    )
    ends = [each for n in (0, 1) for each in (*within(2, n, *said), dies(2, n, 3), exits(3, n))]
    assert Story([*two_ranks((0, 1)), *ends], **SHELLS).outcome.exit_status == status


def stopped_with(asked, *messages, **rules):
    first = [each for n in (0, 1) for each in within(1, n, *messages)]
    signals = [each for n in (0, 1) for each in within(2.5, n, m.Heard(SIGTERM))]
    return [*two_ranks(), *first, (2, asked), *signals], {**WRAP, "has_grace": False, **rules}


HANDLES = m.Handlers(frozenset([SIGTERM]))


@pytest.mark.parametrize("how", [HANDLES, m.Cooperates()])
def test_the_grace_lasts_while_a_rank_that_would_have_lived_on_is_working(how):
    events, rules = stopped_with(e.Signalled(SIGTERM), how)
    blocked = m.Progress(blocked=0, in_a_wait=True)
    story = Story([*events, *within(9, 1, blocked), *within(100, 0, blocked)], 130, **rules)
    assert 104 < min(at for at, _ in in_worlds(story, a.Kill)) < 120
    cuts = (at for at, each in in_worlds(story, a.Tell) if isinstance(each.message, m.Cut))
    assert min(cuts) > 104


@pytest.mark.parametrize(
    ("asked", "how", "rules"),
    [
        (e.Signalled(SIGTERM), m.Taken(SIGTERM, True), {}),
        (e.Signalled(SIGTERM), HANDLES, {"has_grace": True}),
        (e.StopAsked(), HANDLES, {}),
        (e.Tick(), HANDLES, {"timeout": 2}),
    ],
)
def test_but_not_for_others_nor_in_a_stop_that_is_ours(asked, how, rules):
    events, rules = stopped_with(asked, how, **rules)
    assert min(at for at, _ in in_worlds(Story(events, **rules), a.Kill)) < 34


def test_a_rank_that_is_gone_without_a_word_fails_no_job():
    events = [*two_ranks((0, 1)), dies(2, 0), dies(2, 1), exits(3, 0), exits(3, 1)]
    assert Story(events, **SHELLS).outcome.exit_status == 0


def test_but_is_named_if_its_wrapper_fails():
    events = [*two_ranks((0, 1)), dies(2, 1), exits(2, 1, 137), dies(3, 0), exits(3, 0, -SIGTERM)]
    outcome = Story(events, **SHELLS).outcome
    assert (outcome.exit_status, outcome.failures[0].pid) == (137, 101)


def test_or_if_its_launcher_does():
    events = [*two_ranks(), dies(2, 1), *within(3, 0, m.Ended()), dies(3, 0), exits(4, 0, 1)]
    outcome = Story(events, **WRAP).outcome
    assert (outcome.exit_status, outcome.cause.rank) == (1, 1)
    assert "as by SIGKILL" in outcome.failures[0].summary


def test_a_failure_that_the_command_had_outlived_is_not_the_cause_of_a_later_stop():
    failed = [*within(2, 1, m.Ended(BOOM._replace(at=2))), dies(2, 1), dies(2, 0, -SIGKILL)]
    story = Story([*two_ranks(), *failed, (9, e.Signalled(SIGINT)), exits(10, 0, 2)], **WRAP)
    assert (story.outcome.cause.kind, story.outcome.exit_status) == ("signal", 130)


@pytest.mark.parametrize(
    ("exit_at", "is_its_failure", "is_told"), [(4, False, True), (6, True, True), (6, False, False)]
)
def test_word_of_a_stop_excuses_a_rank_only_if_no_failure_began_that(
    exit_at, is_its_failure, is_told
):
    """The other node may answer our wrapper's exit before we have swept, or fail sooner."""
    failed = [*within(2, 0, m.Joined(), m.Ended(BOOM._replace(at=2))), dies(2, 0, 1)]
    stops = 4.5, e.NodeSaid(1, NodeView(SIGTERM, is_for_a_failure=is_its_failure))
    events = [knocks(1, 100, 0), *failed, exits(exit_at, 0, 1), stops, node_ends(9, stop=SIGTERM)]
    story = Story(events, nprocs=1, nodes=2, sweep=1, **SHELLS)
    assert (BOOM.summary in [each.summary for each in story.outcome.failures]) == is_told


def test_a_node_tells_whether_its_stop_is_for_a_failure():
    def told(*events):
        shared = Story(events, 4, nodes=2, **SHELLS).of_kind(a.Share)
        return shared[-1].view.is_for_a_failure

    assert told(exits(1, 0, 1), (2, e.Signalled(SIGTERM)))
    assert not told((1, e.Signalled(SIGTERM)), exits(2, 0, 1))


def test_ranks_that_a_successful_command_has_left_behind_do_not_keep_the_job():
    left = {a.Leftover(100, "python"): 1000}
    story = Story([*two_ranks(), exits(2, 0)], rest=left, **WRAP)
    assert story.swept_at == 32


def test_nor_is_it_the_cause_of_the_commands_own_failure_long_after():
    failed = [*within(2, 1, m.Ended(BOOM._replace(at=2))), dies(2, 1), dies(2, 0, 0)]
    outcome = Story([*two_ranks(), *failed, exits(35, 0, 5)], **WRAP).outcome
    assert (outcome.cause.kind, outcome.exit_status) == ("command", 5)


def test_a_rank_that_its_launcher_kills_after_ctrl_c_has_not_failed():
    ends = [*within(2.2, 1, m.Heard(SIGINT)), dies(3, 1, -SIGKILL), dies(3, 0, 0), exits(3, 0, 1)]
    assert Story([*two_ranks(), (2, e.Signalled(SIGINT)), *ends], **WRAP).outcome.failures == []


@pytest.mark.parametrize("code", [-11, -SIGKILL, 3, None])
@pytest.mark.parametrize(("at", "cause"), [(2, ("failure", 1)), (4, ("signal", 0))])
def test_a_death_is_the_cause_although_its_launchers_signal_is_heard_first(code, at, cause):
    stopped = [*within(2, 0, m.Heard(SIGTERM), m.Ended(interrupted=True)), dies(at, 1, code)]
    story = Story([*two_ranks(), *stopped, dies(5, 0, -SIGTERM), exits(6, 0, 1)], **WRAP)
    found = story.finish.outcome.cause
    assert (found.kind, found.rank) == cause
