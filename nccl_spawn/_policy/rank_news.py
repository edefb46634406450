"""Records what a rank says and how it ends."""

from signal import SIGKILL, SIGTERM

from .._protocol import messages as m
from .._system.signals import PASSED, SHOW, STOPS
from . import blame
from .actions import Result, Tell
from .events import Dumped, Exited, Said
from .outcome import Cause
from .state import Death, RankState, State
from .stop import stops
from .waits import hangs, pictures, stragglers


def on_event(state: State, event: Said | Exited | Dumped, now: float) -> Result:
    match event:
        case Said(index, message):
            return _on_message(state, index, message, now)
        case Dumped(index, frames):
            return (pictures.add(state, index, m.Stack(frames)) if frames else state), ()
        case Exited(index, death):
            return _on_exit(state, index, death, now), ()


def _fail(state: State, rank: RankState, now: float) -> State:
    """Another process may yet take the seat of one that has made no group."""
    may_be_replaced = state.rules.is_world and not rank.joined
    return (
        state if state.failed_at is not None or may_be_replaced else state._replace(failed_at=now)
    )


def _on_exit(state: State, index: int, death: Death, now: float) -> State:
    rank = state.ranks[index]
    if death.code is None:
        death = death._replace(code=_code_by_its_word(state, rank))
    if not rank.failed:
        rank = rank._replace(ended_in_stop=state.stop is not None)
    rank = rank._replace(
        death=death, died_at=state.monotonic(now), moved_at=min(rank.moved_at, now)
    )
    if state.rules.is_world:
        rank = rank._replace(has_called_exec=rank.mute and now > rank.muted_at + blame.SAME_SIGNAL)
    else:
        state = state.with_child(rank.child, state.children[rank.child]._replace(reaped=True))
    state = state.with_rank(index, rank)
    return _fail(state, rank, now) if blame.has_failed(state, rank) else state


def _code_by_its_word(state: State, rank: RankState) -> int | None:
    """The caller ignores SIGCHLD, or the rank is another's child."""
    if not state.rules.is_world:
        return 0 if rank.ended else 255
    if rank.killed_at is not None:
        return -SIGKILL
    if rank.ended and rank.ended.interrupted:
        return -(rank.heard[-1][0] if rank.heard else SIGTERM)
    return 0 if rank.ended else None


def _on_message(state: State, index: int, message: object, now: float) -> Result:
    before = state.ranks[index]
    rank = _record_signals(before, message, state.stop is not None, now)
    state = state.with_rank(index, _record_work(rank, message, state.stop is not None, now))
    state = hangs.on_message(state, index, message, now)
    match message:
        case m.Heard(signum) if signum == SHOW:
            return pictures.take(state, "asked", now)
        case m.Heard(signum) if stops.is_stopped_by(before, signum):
            return _stop_for_rank(state, index, signum, now)
        case m.Taken(signum, True):  # also when asyncio has taken the wake-up descriptor
            return _stop_for_rank(state, index, signum, now)
        case m.WantsAbort(reason):
            asking = state.ranks[index]._replace(wants_abort=m.Why(reason, state.number(index)))
            asking = asking._replace(is_aborted_by_torch=reason == "failed")
            return state.with_rank(index, asking), ()
        case m.Tally():
            rank = before._replace(tallies=(*before.tallies, message)[-stragglers.KEPT :])
            state = state._replace(pacing=state.pacing._replace(has_news=True))
            return state.with_rank(index, rank), ()
        case m.Importing(module, seconds):
            return state._replace(imports={**state.imports, module: seconds}), ()
        case m.Debugging():
            return state, (Tell(index, message),)
        case m.Stack():
            return pictures.add(state, index, message), ()
        case m.Ended(failure) if failure:
            return _fail(state, before, now), ()
    return state, ()


def _stop_for_rank(state: State, index: int, signum: int, now: float) -> Result:
    if state.stop:  # then the signal is most likely our own
        return state, ()
    target = None if signum in state.passed else state.number(index)
    return stops.begin_for(state, Cause("signal", signum=signum, rank=target), now)


def _record_signals(rank: RankState, message: object, stopping: bool, now: float) -> RankState:
    match message:
        case m.Heard(signum) if signum in rank.expected:
            at = rank.expected.index(signum)
            return rank._replace(expected=rank.expected[:at] + rank.expected[at + 1 :])
        case m.Heard(signum) | m.Taken(signum, True) if signum in STOPS or signum in PASSED:
            heard = tuple({**dict(rank.heard), signum: now}.items())
            return rank._replace(heard=heard, taken=rank.taken or isinstance(message, m.Taken))
        case m.Taken(signum, False, when) if not stopping:
            return rank._replace(handled=rank.handled | {signum}, handled_at=when)
        case m.Taken(signum, False, when):
            return rank._replace(
                handled=rank.handled | {signum}, reached_at=rank.reached_at or when
            )
        case m.Raised(when):
            reached_at = (rank.reached_at or when) if stopping else None
            return rank._replace(taken=True, reached_at=reached_at, caught=None)
        case m.Caught():
            return rank._replace(caught=message)
        case m.Found() if stopping:
            return rank._replace(found=rank.found or message)
        case m.Position():
            return rank._replace(position=message, position_at=now)
        case m.Handlers(signums):
            return rank._replace(handlers=signums)
        case m.Audible(active):
            return rank._replace(audible=active)
        case m.Disconnected():  # from now on it is like a command that never ran our code
            handlers = frozenset((*STOPS, *PASSED))
            return rank._replace(mute=True, muted_at=now, handlers=handlers, debugging=False)
    return rank


def _record_work(rank: RankState, message: object, stopping: bool, now: float) -> RankState:
    match message:
        case m.Ready():
            return rank._replace(ready=True)
        case m.Cooperates():
            return rank._replace(cooperates=True)
        case m.Debugging(active):
            return rank._replace(debugging=active)
        case m.Progress():
            return _record_progress(rank, message, stopping, now)
        case m.Stack():
            return rank._replace(asked=False)
        case m.Unwinding(None):  # it has recovered
            return rank._replace(unwinding=None, unfinished=None, abort_at=None)
        case m.Unwinding(failure):
            return rank._replace(unwinding=failure)
        case m.Ended():
            return rank._replace(ended=message, ended_in_stop=stopping)
        case m.Teardown(active, final):
            return rank._replace(teardown=active, final=final)
        case m.Marked(number, spoiled):
            if spoiled and not stopping:
                has_asked = rank.wants_abort and rank.wants_abort.reason == "asked"
                rank = rank._replace(unfinished="own" if rank.teardown or has_asked else "echo")
            return rank._replace(marked=number, spoiled=rank.spoiled or spoiled)
        case m.Aborted():
            return rank._replace(aborted=True)
        case m.Holding(nccl, store):
            return rank._replace(holds_nccl=nccl, holds_store=store)
    return rank


def _record_progress(rank: RankState, report: m.Progress, stopping: bool, now: float) -> RankState:
    sightings = rank.progress.sighting, report.sighting
    before, after = (each and (each.counts, each.messages) for each in sightings)
    if stopping and before != after:
        rank = rank._replace(moved_at=now)
    waited = report.blocked, report.threads_blocked
    main, threads = (None if each is None else now - each for each in waited)
    return rank._replace(progress=report, waiting_since=main, threads_wait_since=threads)
