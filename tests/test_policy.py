"""The policy alone, on a clock of our own."""

from signal import SIGINT, SIGTERM, SIGUSR1

from hypothesis import given, seed, settings
from hypothesis import strategies as st

from nccl_spawn._policy import state as s
from nccl_spawn._policy import step as policy
from nccl_spawn._protocol import messages as m
from nccl_spawn._protocol.settings import Settings

STEP = 0.05
NCCL, GLOO = "nccl:0:a", "gloo:0:a"


def play(events, seconds=40, nprocs=2, **given_settings):
    """Feed (time, event) pairs between ticks. Killed ranks do not exit, as in state D."""
    state = policy.initial(Settings(**given_settings), nprocs, 0)
    pending = sorted([(0, s.Joining(True)), *events], key=lambda pair: pair[0])
    actions = []
    for tick in range(round(seconds / STEP)):
        now = round(tick * STEP, 2)
        due = [event for at, event in pending if at <= now]
        del pending[: len(due)]
        for event in [*due, s.Tick()]:
            state, more = policy.step(state, event, now)
            actions += [(now, action) for action in more]
        if state.over:
            return actions, now
    return actions, None


def times(actions, wanted):
    return [at for at, action in actions if repr(action) == repr(wanted)]


def progress(rank, count, key=NCCL, **facts):
    return s.Said(rank, m.Progress({key: count}, **facts))


def busy(rank, count, start, end):
    return [(t / 10, progress(rank, count, waiting=True, busy=True)) for t in range(start, end)]


CTRL_C = (0, s.Signalled(SIGINT))
ABORT = s.Tell(1, m.Abort())
OWN_HANDLER = (0, s.Said(1, m.Handlers(frozenset([SIGINT]))))


def test_a_deaf_rank_is_aborted_and_then_killed():
    actions, _ = play([CTRL_C])
    assert (times(actions, ABORT), times(actions, s.Kill(1))) == ([1], [4])


def test_a_rank_that_has_taken_the_signal_gets_the_whole_grace():
    actions, _ = play([CTRL_C, (0.5, s.Said(1, m.Taken(SIGINT, True)))])
    assert (times(actions, ABORT), times(actions, s.Kill(1))) == ([27], [30])


def test_nccl_work_may_drain_for_a_third_of_the_grace():
    actions, _ = play([CTRL_C, (0, s.Said(0, m.Raised())), *busy(1, 5, 1, 150)])
    assert (times(actions, ABORT), times(actions, s.Kill(1))) == ([10], [13])


def test_a_rank_whose_work_has_just_drained_gets_time_to_take_the_signal():
    drained = (3, progress(1, 5, waiting=True))
    actions, _ = play([CTRL_C, *busy(1, 5, 1, 30), drained, (3.5, s.Said(1, m.Raised()))], 20)
    assert times(actions, ABORT) == []


def test_a_stranded_rank_is_aborted_although_it_has_its_own_handler():
    left = (5, progress(0, 4, left=True))
    actions, _ = play([OWN_HANDLER, CTRL_C, (0, s.Said(0, m.Raised())), left, *busy(1, 5, 1, 99)])
    assert times(actions, ABORT) == [6]


def test_ranks_interrupted_at_the_same_collective_may_save_together():
    events = [CTRL_C, (0, s.Said(0, m.Raised())), (0, s.Said(1, m.Raised()))]
    events += [(1, progress(0, 4, interrupted={NCCL: 4}))]
    events += [(1, progress(1, 5, interrupted={NCCL: 4}, waiting=True, busy=True))]
    assert times(play(events)[0], ABORT) == [27]


def test_a_long_native_save_beside_a_dead_peer_is_not_an_nccl_wait():
    saving = (1, s.Said(1, m.Progress({NCCL: 5, GLOO: 5}, waiting=True)))
    actions, _ = play([OWN_HANDLER, CTRL_C, (0, s.Exited(0, -11)), saving])
    assert times(actions, s.Tell(1, m.Abort(gloo_only=True))) == [2]
    assert times(actions, ABORT) == [27]


def test_repeats_of_ctrl_c_within_half_a_second_or_by_another_route_count_as_one():
    again = [(0.4, s.Signalled(SIGINT)), (0.8, s.Signalled(SIGINT, "relay"))]
    actions, _ = play([OWN_HANDLER, CTRL_C, *again, (2, s.Signalled(SIGINT))])
    assert times(actions, s.Kill(1)) == [2]


def test_a_scheduler_that_signals_the_rank_just_after_us_spares_it_our_copy():
    actions, _ = play([OWN_HANDLER, CTRL_C, (0.05, s.Said(1, m.Heard(SIGINT)))], 1)
    assert (times(actions, s.Send(0, SIGINT)), times(actions, s.Send(1, SIGINT))) == ([0], [])


def test_a_rank_with_nccl_stays_until_its_peer_has_aborted():
    holding = [(0, s.Said(0, m.Raised())), (0, progress(0, 4, left=True))]
    holding += [(0.2, s.Said(0, m.Holding(nccl=True, store=False)))]
    actions, _ = play([CTRL_C, *holding, *busy(1, 5, 1, 15), (1.5, s.Said(1, m.Aborted()))], 3)
    assert times(actions, s.Tell(0, m.Release())) == [1.5]


def test_the_grace_of_a_normal_end_counts_only_while_no_rank_works():
    inside, outside = m.Teardown(True), m.Teardown(False)
    events = [(0, s.Said(0, inside)), (5, s.Said(1, inside)), (6, s.Said(1, outside))]
    actions, _ = play([*events, (20, s.Said(1, inside))], shutdown_timeout=2)
    assert times(actions, s.Kill(0)) == times(actions, s.Kill(1)) == [22]


def test_work_on_another_node_holds_that_grace_too():
    events = [(0, s.Remote((), False)), (0, s.Said(0, m.Teardown(True))), (0, s.Exited(1, 0))]
    actions, _ = play([*events, (9, s.Remote((), True))], shutdown_timeout=2)
    assert times(actions, s.Kill(0)) == [11]


RANKS = st.integers(0, 2)
STOPS = st.sampled_from([SIGINT, SIGTERM])
COUNTS = st.dictionaries(st.sampled_from([NCCL, GLOO, "nccl:1:b"]), st.integers(0, 3))
FLAG = st.booleans()
MESSAGES = st.one_of(
    st.builds(m.Heard, st.sampled_from([SIGINT, SIGTERM, SIGUSR1])),
    st.builds(m.Handlers, st.frozensets(STOPS)),
    st.builds(m.Taken, STOPS, FLAG),
    st.builds(m.Progress, COUNTS, FLAG, st.none() | COUNTS, FLAG, FLAG),
    st.builds(m.Ended, st.sampled_from([None, m.Failure(0, 1, "boom")])),
    st.builds(m.Teardown, FLAG, FLAG),
    st.builds(m.Holding, FLAG, FLAG),
    st.sampled_from([m.Raised(), m.Cooperates(), m.Aborted()]),
)
EVENTS = st.one_of(
    st.builds(s.Said, RANKS, MESSAGES),
    st.builds(s.Exited, RANKS, st.sampled_from([0, 1, -11])),
    st.builds(s.Signalled, st.sampled_from([SIGINT, SIGTERM, SIGUSR1]), st.just("handler")),
    st.just(s.Halt("caller", SIGTERM)),
)
MOMENTS = st.integers(0, 120).map(lambda step: round(step * STEP, 2))


def said(events, rank, before):
    ordered = sorted(events, key=lambda pair: pair[0])
    mine = [e for at, e in ordered if isinstance(e, s.Said) and e.rank == rank and at <= before]
    return [event.message for event in mine]


@seed(20261225)
@settings(max_examples=300, deadline=None, database=None)
@given(st.lists(st.tuples(MOMENTS, EVENTS), max_size=25), st.sampled_from([0, 2, 9]), MOMENTS)
def test_any_sequence_ends_in_time_and_kills_no_earlier_than_allowed(events, grace, abort_after):
    events = [*events, (6.5, s.Signalled(SIGTERM))]
    actions, ended = play(events, 18, 3, shutdown_timeout=grace, abort_after=abort_after)
    stop = next((action.stop for _, action in actions if isinstance(action, s.Begin)), None)
    assert ended is not None
    assert ended <= (stop.at if stop else 6.5) + grace + policy.REAP_WAIT + 2 * STEP

    presses = sorted(at for at, event in events if repr(event) == repr(s.Signalled(SIGINT)))
    for now, action in actions:
        if not isinstance(action, s.Kill) or any(presses[0] + 0.5 < at <= now for at in presses):
            continue
        if stop is None or now < stop.at:  # only when all have left the user's code
            for rank in range(3):
                gone = any(
                    isinstance(e, s.Exited) and e.rank == rank and at <= now for at, e in events
                )
                marks = [each for each in said(events, rank, now) if isinstance(each, m.Teardown)]
                assert gone or marks[-1].active
            assert now >= grace
        elif now < stop.at + grace - 1e-9:
            messages = said(events, action.rank, now)
            handlers = [each.signums for each in messages if isinstance(each, m.Handlers)]
            assert not any(isinstance(each, m.Raised | m.Cooperates) for each in messages)
            assert not any(isinstance(each, m.Taken) and each.ours for each in messages)
            assert not (handlers and stop.signum in handlers[-1])
            assert now >= stop.at + abort_after + policy.AFTER_ABORT - 1e-9
    for rank in range(3):
        assert len(times(actions, s.Kill(rank))) <= 1
        assert (
            len(times(actions, s.Send(rank, SIGINT)) + times(actions, s.Send(rank, SIGTERM))) <= 1
        )
