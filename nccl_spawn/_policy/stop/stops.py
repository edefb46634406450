"""When a stop begins, and what is recorded as its cause."""

from signal import SIGINT, SIGTERM

from ..._protocol.messages import Watch
from ..._system.signals import PASSED, STOPS
from ..actions import Begin, Notice, Result, Tell
from ..events import Halt
from ..outcome import Cause, Reason
from ..state import RankState, State, Stop

NOTICE_AFTER = 2.0
_LAST_WORDS = 3.0  # for the kill, the other nodes, the cause and the report


def begin(state: State, reason: Reason, signum: int, now: float) -> Result:
    if state.stop:
        return state, ()
    grace = grace_for(state, signum if reason == "signal" or signum in PASSED else None, now)
    if reason == "failure" and state.grace_period is not None:
        grace = state.grace_period
    stop = Stop(reason, signum, now, grace, binds=not state.rules.is_world)
    watch = (Tell(index, Watch()) for index, rank in enumerate(state.ranks) if rank.alive)
    return state._replace(stop=stop), (Begin(stop), *watch)


def grace_for(state: State, signum: int | None, now: float) -> float:
    """A scheduler's SIGTERM is followed by its SIGKILL, and its warning by the job's end."""
    given, (kill_wait, ends_at) = state.rules.settings.shutdown_timeout, state.rules.limits
    before_kill = 0.0 if kill_wait is None else max(kill_wait - _LAST_WORDS, kill_wait / 2)
    if signum in PASSED and ends_at is not None:
        return max(given, ends_at - state.monotonic(now) + before_kill)
    if state.rules.has_grace or kill_wait is None:
        return given
    return before_kill if signum == SIGTERM else max(given, before_kill)


def begin_for(state: State, cause: Cause, now: float) -> Result:
    """Record the first cause of each kind, even in a stop: it may rule out a restart."""
    assert cause.kind != "success"
    if all(each.kind != cause.kind for each in state.causes):
        state = state._replace(causes=(*state.causes, cause._replace(at=state.monotonic(now))))
    return begin(state, cause.kind, cause.signum or SIGTERM, now)


def on_halt(state: State, halt: Halt, now: float) -> Result:
    if state.stop and halt.reason == "caller":
        return state, ()
    return begin_for(state, Cause(halt.reason, text=halt.text), now)


def is_past_timeout(state: State, now: float) -> bool:
    timeout = state.rules.settings.timeout
    is_elsewhere = any(view.has_timed_out for view in state.others.values())
    return timeout is not None and (now >= state.started + timeout or is_elsewhere)


def is_interrupted(state: State) -> bool:
    """Whether the user wants the whole job ended, and not only this attempt."""
    return any(cause.kind in ("signal", "timeout") for cause in state.causes)


def awaited_nodes(state: State) -> tuple[int, ...]:
    """Those that have yet to say how they ended, and still can."""
    if 0 in state.lost:  # all news comes through node 0
        return ()
    return tuple(n for n, view in state.others.items() if not view.end and n not in state.lost)


def is_working(state: State) -> bool:
    is_there = any(rank.alive for rank in state.ranks) or bool(state.rest and state.rest.processes)
    return state.phase == "running" and (state.launching or is_there)


def signal_for(state: State, rank: RankState) -> int:
    """A signal that ends the caller of start_processes reaches its ranks as SIGINT."""
    assert state.stop is not None
    signum = state.stop.signum
    is_callers = any(cause.kind == "signal" and cause.rank is None for cause in state.causes[:1])
    handled = rank.handlers | rank.handled
    prefers = SIGINT in handled and signum not in handled and not rank.cooperates
    return SIGINT if is_callers and prefers and not state.rules.signals_groups else signum


def is_stopped_by(rank: RankState, signum: int) -> bool:
    """Whether this signal, from another to the rank, is a stop."""
    is_for_its_debugger = rank.debugging and signum == SIGINT
    is_its_own = signum in rank.handlers or is_for_its_debugger
    return signum in STOPS and not is_its_own and signum not in rank.expected


def is_unaware(state: State, rank: RankState) -> bool:
    """Whether it has no way of its own to meet the stop's signal, and has not taken it."""
    if not state.stop or rank.taken or rank.ended or rank.cooperates or rank.teardown:
        return False
    signum = signal_for(state, rank)
    # A signal that we sent and never heard arrive went to native code: a handler, or sigwait.
    is_unheard = rank.ready and rank.audible and signum in rank.expected
    return not is_unheard and signum not in rank.handlers | rank.handled


def has_had_a_fatal_signal(state: State, rank: RankState) -> bool:
    """One that would have ended it at once without us."""
    if not state.stop or rank.signalled_at is None:
        return False
    if not state.rules.is_world:
        return state.stop.signum != SIGINT
    signums = {signum for signum, _ in rank.heard} - rank.handlers - rank.handled
    return not signums.isdisjoint(set(STOPS) - {SIGINT})


def begin_if_due(state: State, now: float) -> Result:
    """After a failure. Also at the timeout, unless it has ranks to show first: see pictures.py."""
    failed, joining = state.failed_at, state.joining_since
    if failed is not None and joining is not None and not state.stop:
        due = max(failed, joining) + (state.grace_period or 0)
        if now >= due and is_working(state):
            return begin(state, "failure", SIGTERM, now)
    if is_past_timeout(state, now) and _timeout_matters(state):
        return begin_for(state, Cause("timeout"), now)
    return state, ()


def _timeout_matters(state: State) -> bool:
    if state.phase in ("preparing", "over"):
        return True
    if state.stop or state.failed_at is not None:  # it ends anyway, but must not start again
        may_go_on = state.restarts < state.rules.max_restarts
        return may_go_on or any(cause.kind == "resize" for cause in state.causes)
    return not is_working(state) and bool(awaited_nodes(state))


def notice_if_slow(state: State, now: float) -> Result:
    if not state.stop or state.noticed or state.impatient or now < state.stop.at + NOTICE_AFTER:
        return state, ()
    if state.is_shown_by_worlds or not state.stop.binds:
        return state, ()
    places = {
        state.number(index): rank.progress.where
        for index, rank in enumerate(state.ranks)
        if rank.alive and not (rank.holds_nccl or rank.holds_store or rank.overdue)
    }
    nodes = awaited_nodes(state) if state.phase == "concluding" and state.interrupt else ()
    if not places and not nodes:
        return state, ()
    return state._replace(noticed=True), (Notice(places, nodes),)


def notice_the_rest(state: State, now: float) -> Result:
    rest = state.rest if state.phase == "running" else None
    if not rest or not rest.processes or rest.noticed or now < rest.since + NOTICE_AFTER / 2:
        return state, ()
    return state._replace(rest=rest._replace(noticed=True)), (Notice({}, (), rest.processes),)
