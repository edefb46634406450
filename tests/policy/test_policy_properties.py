"""What holds for any list of events."""

from signal import SIGINT, SIGTERM, SIGURG, SIGUSR1

from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._policy.deadlines import AFTER_ABORT
from nccl_spawn._policy.ending import OTHERS_WAIT, REAP_WAIT
from nccl_spawn._policy.other_nodes import all_peers
from nccl_spawn._policy.outcome import Cause, Outcome
from nccl_spawn._policy.pictures import NODES_WAIT
from nccl_spawn._policy.state import Death, NodeView, Peer
from nccl_spawn._protocol import messages as m

from story import BOOM, GLOO, NCCL, STEP, Story

RANKS, NODES, FLAG = st.integers(0, 2), st.integers(1, 2), st.booleans()
STOPS = st.sampled_from([SIGINT, SIGTERM])
COUNTS = st.dictionaries(st.sampled_from([NCCL, GLOO, NCCL._replace(name="1")]), st.integers(0, 3))
GROUPS = st.frozensets(st.sampled_from([NCCL, GLOO]))
PROGRESS = st.builds(
    lambda *fields: m.Progress(*fields),  # so that the later fields keep their defaults
    COUNTS,
    FLAG,
    st.none() | COUNTS,
    FLAG,
    FLAG,
    st.just(""),
    GROUPS,
    GROUPS,
    FLAG,
    st.sampled_from(["", "barrier", "all_reduce"]),
    FLAG,
    FLAG,
)
MESSAGES = st.one_of(
    st.builds(m.Heard, st.sampled_from([SIGINT, SIGTERM, SIGUSR1, SIGURG])),
    st.builds(m.Handlers, st.frozensets(STOPS)),
    st.builds(m.Taken, STOPS, FLAG, st.just(0)),
    PROGRESS,
    st.builds(m.Teardown, FLAG, FLAG),
    st.builds(m.Holding, FLAG, FLAG),
    st.sampled_from([m.Ended(), m.Ended(BOOM), m.Ready(1), m.Stack(())]),
    st.sampled_from([m.Raised(), m.Cooperates(), m.Aborted()]),
    st.sampled_from([m.Joined(), m.Pulse(), m.Pulse(2, 1, 2), m.Seen()]),
)
PEERS = st.lists(st.builds(Peer, FLAG, PROGRESS), max_size=2).map(tuple)
ELSEWHERE = m.Why("deaf", 9)
VIEWS = st.builds(
    lambda *fields: NodeView(*fields),
    st.none() | STOPS,
    FLAG,
    PEERS,
    st.none() | RANKS,
    st.none(),
    RANKS,
    st.just(ELSEWHERE),
    RANKS,
)
LOCAL = st.one_of(
    st.builds(e.Said, RANKS, MESSAGES),
    st.builds(e.Said, RANKS, MESSAGES),
    st.builds(e.Exited, RANKS, st.sampled_from([Death(0), Death(1), Death(-11)])),
    st.sampled_from([e.Signalled(each) for each in (SIGINT, SIGTERM, SIGUSR1, SIGURG)]),
    st.sampled_from([e.Halt("caller"), e.Halt("internal"), e.NodeWaits()]),
    st.sampled_from([e.StopAsked(), e.PictureAsked("visit"), e.PictureAsked("glance")]),
)
ENDED = NodeView(SIGTERM, True, (), 0, Outcome((Cause("timeout"),)))
REMOTE = st.builds(e.NodeSaid, NODES, VIEWS | st.just(ENDED))
REMOTE |= st.builds(e.NodeLost, NODES, st.just(0), st.just("is gone"))
MOMENTS = st.integers(0, 120).map(lambda step: round(step * STEP, 2))
LAST_SIGNAL = 6.5
PICTURE = 0.35 + 3 * STEP  # the longest that taking one holds up a kill or a timeout
EXACT = 1e-9


@seed(20261225)
@settings(max_examples=500, deadline=None, database=None, phases=[Phase.generate])
@given(
    st.lists(st.tuples(MOMENTS, LOCAL), max_size=25),
    st.none() | st.lists(st.tuples(MOMENTS, REMOTE), max_size=6),
    st.sampled_from([0, 2, 9]),
    MOMENTS,
    st.sampled_from([None, 1, 4]),
)
def test_any_job_ends_in_time_and_is_forced_no_earlier_than_allowed(
    local, remote, grace, abort_after, timeout
):
    events = [*local, *(remote or ()), (LAST_SIGNAL, e.Signalled(SIGTERM))]
    limits = {"shutdown_timeout": grace, "abort_after": abort_after, "timeout": timeout}
    story = Story(events, 50, 3, 1 if remote is None else 3, **limits)
    [stop] = [each.stop for each in story.of_kind(a.Begin)] or [None]

    began = stop.at if stop else LAST_SIGNAL
    assert story.swept_at <= began + grace + PICTURE + REAP_WAIT + 2 * STEP
    for_others = 0 if remote is None else grace + OTHERS_WAIT
    assert story.finished_at <= max(story.swept_at, LAST_SIGNAL) + for_others + 2 * STEP
    whole_picture = PICTURE + NODES_WAIT * (remote is not None)
    if timeout and story.swept_at > timeout + whole_picture:
        assert began <= timeout + whole_picture
    if stop and stop.reason != "remote":  # for that one, the other node has the cause
        assert story.outcome.exit_status != 0

    for (now, action), state in zip(story.actions, story.states, strict=True):
        if isinstance(action, a.Kill) and not state.impatient:
            check_kill(now, state, state.ranks[action.rank], grace, abort_after)
        elif isinstance(action, a.Tell) and isinstance(action.message, m.Cut):
            check_force(now, state, state.ranks[action.rank], grace, abort_after)
            check_cut(state, action.message)
        elif isinstance(action, a.SetMark) and action.mark.begun < action.mark.announced:
            if (why := state.round.why) not in (m.Why("lost"), ELSEWHERE):
                check_force(now, state, state.ranks[why.rank], grace, abort_after)
        elif isinstance(action, a.Tell) and isinstance(action.message, m.Abort):
            assert state.round.at <= now and state.round.stage == "begun"
    for rank in range(3):
        assert len(story.times(a.Kill(rank))) <= 1
        assert len(story.times(a.Send(rank, SIGINT)) + story.times(a.Send(rank, SIGTERM))) <= 1
    assert len(story.of_kind(a.SetLastStep)) <= 1
    assert story.state.round.number <= 2 + 6  # the other nodes', and a rank's in a stop and before


def is_listening(state, rank):
    handles = state.stop.signum in rank.handlers | rank.handled
    return rank.taken or rank.cooperates or rank.ended or handles


def since_when(state):
    """With no stop, force needs every rank of every node to have left the user's code."""
    if state.stop:
        return state.stop.at
    assert all(rank.teardown or not rank.alive for rank in state.ranks)
    assert all(view.closing or view.end or n in state.lost for n, view in state.others.items())
    return state.closing_since or 0


def check_kill(now, state, rank, grace, abort_after):
    since = since_when(state)
    if now < since + grace - EXACT:
        assert not is_listening(state, rank)
        assert now >= since + abort_after + AFTER_ABORT - EXACT
    if state.stop and grace > abort_after + STEP and state.worked_at is None:
        assert rank.spent_at is not None  # it had its chance to run its `finally`


def check_force(now, state, rank, grace, abort_after):
    since = since_when(state)
    if now < since + grace - min(AFTER_ABORT, grace / 3) - EXACT:
        assert now >= min(since, rank.stranded_since or since) + abort_after - EXACT
        # Before the grace runs out, one that is cleaning up is forced only to free it.
        if not state.stop or is_listening(state, rank):
            assert rank.progress.busy or rank.stranded_since is not None


def check_cut(state, cut):
    live = [progress for alive, progress, _ in all_peers(state) if alive]
    if any(each.threads for each in live):
        assert not cut.strays
        assert all(cut.groups.isdisjoint(each.used) for each in live)
