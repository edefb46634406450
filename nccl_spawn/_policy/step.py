"""Every decision about a job, as one pure function from (state, event, time) to (state, actions).

There is no clock, signal or process here, so a race is tested as a list of events. Events only
record what happened. Deadlines are acted on at a Tick. docs/architecture.md has the table.
"""

from signal import SIGINT, SIGTERM

from .._protocol import messages as m
from .._protocol.settings import Settings
from .._system.signals import PASSED, SHOW, STOPS
from .state import (
    Action,
    Begin,
    Event,
    Exited,
    Halt,
    Joining,
    Kill,
    Notice,
    Peer,
    Rank,
    Reason,
    Remote,
    Result,
    Said,
    Send,
    Show,
    Signalled,
    State,
    Stop,
    Tell,
)
from .waits import Horizon

SAME_SIGNAL = 0.5  # repeats within this count as one
OWN_COPY = 0.1  # how long a scheduler that signals every pid gets to reach a rank before we do
AFTER_ABORT = 3.0
NOTICE_AFTER = 2.0
REAP_WAIT = 1.0  # then a rank that outlives SIGKILL is left to the sweep
TICK = 0.02


def initial(settings: Settings, nprocs: int, now: float, *, watchdogs: bool = True) -> State:
    # A plain command tells us nothing, so assume that it handles signals itself.
    rank = Rank() if watchdogs else Rank(handlers=frozenset(STOPS))
    return State(settings, (rank,) * nprocs, now)


def step(state: State, event: Event, now: float) -> Result:
    """Return the next state and the actions that the caller must carry out, in order."""
    match event:
        case Said(index, message):
            return _on_message(state, index, message, now)
        case Exited(index, code):
            rank = state.ranks[index]
            state = _update(state, index, rank._replace(alive=False))
            hung_after_success = rank.ended and rank.killed_at is not None
            return (_fail(state, now) if code and not hung_after_success else state), ()
        case Signalled(signum, source):
            return _on_signal(state, signum, source, now)
        case Halt(reason, signum):
            return _begin(state, reason, signum, now)
        case Joining(active, grace_period):
            return state._replace(
                joining_since=now if active else None, grace_period=grace_period
            ), ()
        case Remote(peers, closing):
            return state._replace(remote=peers, remote_closing=closing), ()
    return _tick(state, now)


def patience(state: State, now: float) -> float | None:
    """How long the loop may sleep if nothing happens. None: for ever."""
    held_failure = state.failed_at is not None and state.joining_since is not None
    if state.stop or state.passing or held_failure or state.closing_since is not None:
        return TICK
    timeout = state.settings.timeout
    return None if timeout is None else max(0, state.started + timeout - now)


def peers(state: State) -> tuple[Peer, ...]:
    return tuple(Peer(rank.alive, rank.progress) for rank in state.ranks)


def is_closing(state: State) -> bool:
    """Whether no rank of this node is doing the user's work any more."""
    return all(rank.teardown or not rank.alive for rank in state.ranks)


def at_debugger(state: State) -> list[int]:
    """The ranks whose debugger has the next Ctrl-C."""
    ranks = () if state.stop else state.ranks
    return [index for index, rank in enumerate(ranks) if rank.alive and rank.debugging]


def _update(state: State, index: int, rank: Rank) -> State:
    return state._replace(ranks=(*state.ranks[:index], rank, *state.ranks[index + 1 :]))


def _fail(state: State, now: float) -> State:
    return state if state.failed_at is not None else state._replace(failed_at=now)


def _begin(
    state: State, reason: Reason, signum: int, now: float, rank: int | None = None
) -> Result:
    if state.stop:
        return state, ()
    grace = state.settings.shutdown_timeout
    if reason == "failure" and state.grace_period is not None:
        grace = state.grace_period
    stop = Stop(reason, signum, now, grace, rank)
    return state._replace(stop=stop), (Begin(stop),)


def _on_signal(state: State, signum: int, source: str, now: float) -> Result:
    if signum == SHOW:
        return state, (Show("the ranks are running"),)
    if signum in PASSED:
        return state._replace(passing=(*state.passing, (signum, now))), ()
    if signum == SIGINT:
        if debugging := at_debugger(state):
            last = state.debugger_interrupt
            if last and source != last[0] and now - last[1] <= SAME_SIGNAL:
                return state, ()
            state = state._replace(debugger_interrupt=(source, now))
            return state, tuple(Send(index, signum) for index in debugging)
        if state.interrupt is None:
            state = state._replace(interrupt=(source, now))
        elif source == state.interrupt[0] and now - state.interrupt[1] > SAME_SIGNAL:
            state = state._replace(impatient=True)
    return _begin(state, "signal", signum, now)


def _on_message(state: State, index: int, message: object, now: float) -> Result:
    before = state.ranks[index]
    state = _update(state, index, _record(before, message, now))
    match message:
        case m.Heard(signum) if signum == SHOW:
            return _on_signal(state, signum, "rank", now)
        case m.Heard(signum) if signum in STOPS and signum not in before.handlers:
            if not (before.debugging and signum == SIGINT) and signum not in before.expected:
                return _begin(state, "signal", signum, now, index)
        case m.Taken(signum, True):  # also when asyncio has taken the wake-up descriptor
            return _begin(state, "signal", signum, now, index)
        case m.Ended(failure) if failure:
            return _fail(state, now), ()
    return state, ()


def _record(rank: Rank, message: object, now: float) -> Rank:
    match message:
        case m.Heard(signum) if signum in rank.expected:
            at = rank.expected.index(signum)
            return rank._replace(expected=rank.expected[:at] + rank.expected[at + 1 :])
        case m.Heard(signum) | m.Taken(signum, True) if signum in STOPS or signum in PASSED:
            heard = tuple({**dict(rank.heard), signum: now}.items())
            return rank._replace(heard=heard, taken=rank.taken or isinstance(message, m.Taken))
        case m.Handlers(signums):
            return rank._replace(handlers=signums)
        case m.Cooperates():
            return rank._replace(cooperates=True)
        case m.Debugging(active):
            return rank._replace(debugging=active)
        case m.Progress():
            return rank._replace(progress=message, busy_at=now if message.busy else rank.busy_at)
        case m.Ended(failure, interrupted):
            return rank._replace(ended=True, failed=interrupted or failure is not None)
        case m.Teardown(active, final):
            return rank._replace(teardown=active, final=final)
        case m.Raised():
            return rank._replace(taken=True)
        case m.Aborted():
            return rank._replace(aborted=True)
        case m.Holding(nccl, store):
            return rank._replace(holds_nccl=nccl, holds_store=store)
    return rank


def _tick(state: State, now: float) -> Result:
    actions: list[Action] = []
    for phase in (_start_due_stop, _pass_signals, _enforce, _release):
        state, more = phase(state, now)
        actions += more
    over = all(
        not rank.alive or (rank.killed_at is not None and now >= rank.killed_at + REAP_WAIT)
        for rank in state.ranks
    )
    return state._replace(over=over), tuple(actions)


def _start_due_stop(state: State, now: float) -> Result:
    if state.stop or not any(rank.alive for rank in state.ranks):
        return state, ()
    failed, joining, timeout = state.failed_at, state.joining_since, state.settings.timeout
    delay = state.grace_period or 0
    if failed is not None and joining is not None and now >= max(failed, joining) + delay:
        return _begin(state, "failure", SIGTERM, now)
    if timeout is not None and now >= state.started + timeout:
        state, actions = _begin(state, "timeout", SIGTERM, now)
        return state, (Show(f"the timeout of {timeout:g} s has passed"), *actions)
    if not (is_closing(state) and state.remote_closing):
        return state._replace(closing_since=None), ()
    return (state._replace(closing_since=now) if state.closing_since is None else state), ()


def _pass_signals(state: State, now: float) -> Result:
    due = [each for each in state.passing if now >= each[1] + OWN_COPY]
    if not due and not state.stop:
        return state, ()
    ranks, actions = [], []
    for index, rank in enumerate(state.ranks):
        wanted = list(due)
        stop = None if rank.signalled else state.stop
        # Our own handler acts only once, so only the user's needs sparing a second copy.
        if stop and (stop.signum not in rank.handlers or now >= stop.at + OWN_COPY):
            rank = rank._replace(signalled=True)
            wanted += [] if rank.failed else [(stop.signum, stop.at)]
        for signum, at in wanted if rank.alive and not rank.final else ():
            if not any(each == signum and when >= at - SAME_SIGNAL for each, when in rank.heard):
                rank = rank._replace(expected=(*rank.expected[-8:], signum))
                actions.append(Send(index, signum))
        ranks.append(rank)
    return state._replace(ranks=tuple(ranks), passing=state.passing[len(due) :]), tuple(actions)


def _enforce(state: State, now: float) -> Result:
    """Abort and kill, in a stop or while all ranks are in teardown."""
    since = state.stop.at if state.stop else state.closing_since
    if since is None:
        return state, ()
    horizon = Horizon(peers(state) + state.remote)
    ranks = list(state.ranks)
    actions: list[Action] = []
    kills: list[Action] = []
    for index, rank in enumerate(ranks):
        if not rank.alive or rank.killed_at is not None:
            continue
        stranded = horizon.stranded_in(rank.progress)
        if bool(stranded) != (rank.stranded_since is not None):
            rank = rank._replace(stranded_since=now if stranded else None)
        abort_time, kill_time = _deadlines(state, rank, since, stranded)
        if state.impatient or now >= kill_time:
            rank = rank._replace(killed_at=now)
            kills.append(Kill(index))
        elif rank.abort_at is None and now >= abort_time:
            rank = rank._replace(abort_at=now)
            actions.append(Tell(index, m.Abort()))
        elif not rank.cut and "gloo" in stranded and now >= _stranded_deadline(state, rank):
            rank = rank._replace(cut=True)
            actions.append(Tell(index, m.Abort(gloo_only=True)))
        ranks[index] = rank
    state = state._replace(ranks=tuple(ranks))
    if kills:
        actions += [Show("some ranks have not ended and will be killed"), *kills]
    elif state.stop and not state.noticed and now >= since + NOTICE_AFTER:
        state = state._replace(noticed=True)
        awaited = [i for i, rank in enumerate(ranks) if rank.alive and not rank.holds_nccl]
        actions += [Notice(tuple(awaited))] if awaited else []
    return state, tuple(actions)


def _stranded_deadline(state: State, rank: Rank) -> float:
    assert rank.stranded_since is not None
    return rank.stranded_since + state.settings.abort_after


def _deadlines(state: State, rank: Rank, since: float, stranded: set[str]) -> tuple[float, float]:
    """When to abort the rank's communicators, and when to kill it."""
    stop, abort_after = state.stop, state.settings.abort_after
    grace = stop.grace if stop else state.settings.shutdown_timeout
    if rank.failed:  # a short grace_period is for the peers, not for the failed rank's own exit
        grace = max(grace, state.settings.shutdown_timeout)
    deadline = since + grace
    drained = since + max(grace / 3, abort_after)
    deaf = stop and not (
        rank.taken or rank.ended or rank.cooperates or stop.signum in rank.handlers
    )
    if deaf and not rank.teardown:
        working_until = since if "nccl" in stranded else max(since, rank.busy_at)
        kill_time = deadline if rank.abort_at is None else rank.abort_at + AFTER_ABORT
        return min(working_until + abort_after, drained), min(kill_time, deadline)
    abort_time = deadline - min(AFTER_ABORT, grace / 3)
    if "nccl" in stranded:
        abort_time = min(abort_time, _stranded_deadline(state, rank))
    elif stop and rank.teardown and rank.progress.busy:
        abort_time = min(abort_time, drained)
    return abort_time, deadline


def _release(state: State, now: float) -> Result:
    """Let ranks exit once their peers no longer need their GPU memory or their store."""
    holding = [i for i, rank in enumerate(state.ranks) if rank.holds_nccl or rank.holds_store]
    if not holding:
        return state, ()
    live = [rank for rank in state.ranks if rank.alive and rank.killed_at is None]
    store_free = state.stop is not None or all(rank.final for rank in live)
    gpu_free = state.stop is None or all(
        rank.aborted or (rank.progress.left and not rank.progress.busy) for rank in live
    )
    ranks, actions = list(state.ranks), []
    for index in holding:
        rank = ranks[index]
        if (store_free or not rank.holds_store) and (gpu_free or not rank.holds_nccl):
            ranks[index] = rank._replace(holds_nccl=False, holds_store=False)
            actions.append(Tell(index, m.Release()))
    return state._replace(ranks=tuple(ranks)), tuple(actions)
