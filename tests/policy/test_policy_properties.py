"""What holds for any list of events."""

from signal import SIGINT, SIGTERM, SIGURG, SIGUSR1

from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st

from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._policy.ending import OTHERS_WAIT
from nccl_spawn._policy.outcome import Cause, Outcome
from nccl_spawn._policy.state import Death, NodeView, Peer
from nccl_spawn._policy.stop.deadlines import UNTAKEN
from nccl_spawn._policy.stop.remaining import REAP_WAIT
from nccl_spawn._policy.waits.pictures import NODES_WAIT
from nccl_spawn._protocol import messages as m
from nccl_spawn._protocol.sightings import Sighting

from story import BOOM, GLOO, NCCL, STEP, Story, ready, waiting

RANKS, NODES, FLAG = st.integers(0, 2), st.integers(1, 2), st.booleans()
STOPS = st.sampled_from([SIGINT, SIGTERM])
KEYS = st.sampled_from([NCCL, GLOO, NCCL._replace(name="1")])
COUNTS = st.dictionaries(KEYS, st.integers(0, 3))
COUNTED = st.builds(
    lambda *fields: Sighting(*fields), RANKS, COUNTS
)  # the rest keep their defaults
NAMES = st.sampled_from(["barrier", "all_reduce"])
SIGHTINGS = COUNTED | st.builds(waiting, RANKS, NAMES, st.integers(1, 3), KEYS)
BLOCKED = st.sampled_from([None, 0, 3])
PROGRESS = st.builds(
    lambda *fields: m.Progress(*fields), SIGHTINGS, st.just(""), BLOCKED, FLAG, FLAG, FLAG
)
MESSAGES = st.one_of(
    st.builds(m.Heard, st.sampled_from([SIGINT, SIGTERM, SIGUSR1, SIGURG])),
    st.builds(m.Handlers, st.frozensets(STOPS)),
    st.builds(m.Taken, STOPS, FLAG, st.just(0)),
    PROGRESS,
    st.builds(m.Left, COUNTED, st.just(0)),
    st.builds(m.Teardown, FLAG, FLAG),
    st.builds(m.Holding, FLAG, FLAG),
    st.sampled_from([m.Ended(), m.Ended(BOOM), m.Ready(1), m.Stack(())]),
    st.sampled_from([m.Raised(), m.Cooperates(), m.Aborted()]),
    st.sampled_from([m.Joined(), m.Pulse(), m.Pulse(2, 1, 2), m.Seen()]),
)
PEERS = st.lists(
    st.builds(lambda *fields: Peer(*fields), st.integers(3, 8), SIGHTINGS), max_size=2
).map(tuple)
ELSEWHERE = m.Why("stranded", 9)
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
    events = [*ready(0, 1), *local, *(remote or ()), (LAST_SIGNAL, e.Signalled(SIGTERM))]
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
            check_kill(now, state, state.ranks[action.rank], grace)
        elif isinstance(action, a.Tell) and isinstance(action.message, m.Cut):
            check_cut(now, state, state.ranks[action.rank], action.message, grace, abort_after)
        elif isinstance(action, a.Tell) and isinstance(action.message, m.Abort):
            assert state.round.at <= now and state.round.stage == "begun"
    for rank in range(3):
        assert len(story.killed(rank)) <= 1
        assert len(story.times(a.Send(rank, SIGINT)) + story.times(a.Send(rank, SIGTERM))) <= 1
    assert len(story.of_kind(a.SetLastStep)) <= 1
    assert story.state.round.number <= 2 + 6  # the other nodes', and a rank's in a stop and before


def since_when(state):
    """With no stop, force needs every rank of every node to have left the user's code."""
    if state.stop:
        return state.stop.at
    assert all(rank.teardown or not rank.alive for rank in state.ranks)
    assert all(view.closing or view.end or n in state.lost for n, view in state.others.items())
    return state.closing_since or 0


def check_kill(now, state, rank, grace):
    since = since_when(state)
    if now < since + grace - EXACT:
        assert now >= since + UNTAKEN - EXACT and state.stop.signum != SIGINT
        assert state.stop.signum not in rank.handlers | rank.handled
        assert not (rank.taken or rank.cooperates or rank.ended)
        assert not (rank.progress.saving or rank.progress.busy)


def check_cut(now, state, rank, cut, grace, abort_after):
    assert now >= rank.waiting_since + abort_after - EXACT
    if now < since_when(state) + 0.9 * grace - EXACT:
        assert cut.why.reason in ("stranded", "deadlocked")
        assert cut.groups <= rank.progress.sighting.awaited_groups
