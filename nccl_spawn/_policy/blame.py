"""How each rank ended, and whether that is its own fault.

A failing rank's peers often fail, and exit, before it does. So a rank's own error comes before a
communication error, and that before a failure after the stop had reached the rank.
"""

from signal import SIGABRT, SIGKILL, SIGTERM

from .._protocol.messages import Failure
from .._protocol.sightings import Sighting
from .._system import signals
from .outcome import UNFINISHED, Blame, End, RankEnd
from .state import Death, RankState, State

# Signals within this are one, as from a scheduler that reaches a rank before it reaches us.
SAME_SIGNAL = 0.5
_SMALL_JOB = 64
LOST_RESULT = "exit code 0 but no result: it called os._exit or exec, or closed our descriptors"
_NO_WORD = "no word: it was killed, as by SIGKILL, or native code made it exit"
_UNFINISHED: dict[str, tuple[End, Blame, None]] = {
    "own": ("hung", Blame.OWN, None),
    "echo": ("stopped", Blame.COMMUNICATION, None),
}


def is_blamed(state: State, rank: RankState) -> bool:
    return _classify(state, rank)[1] != Blame.NONE


def has_failed(state: State, rank: RankState) -> bool:
    """For a fact. One that is gone without a word may have called C's exit(0)."""
    is_known = rank.death is None or rank.death.code is not None
    return is_known and is_blamed(state, rank)


def is_own_error(failure: Failure | None) -> bool:
    """As against an echo, or the sys.exit() with which a script may answer a signal."""
    return bool(failure and failure.traceback and not (failure.exited or failure.communication))


def judge_all(state: State, now: float) -> tuple[RankEnd, ...]:
    if state.first_rank is None:
        return ()
    ends = [_judge(state, index, now) for index in range(len(state.ranks))]
    never = range(len(ends), state.rules.nprocs)
    return (*ends, *(RankEnd(state.number(index), None, "not_started", None) for index in never))


def _judge(state: State, index: int, now: float) -> RankEnd:
    rank = state.ranks[index]
    end, blame, failure = _classify(state, rank)
    death = rank.death or Death(None)
    code = rank.death.code if rank.death else _code(rank)
    at = failure.at if failure else rank.died_at if rank.death else state.monotonic(now)
    if blame == Blame.OWN and failure and failure.communication:
        blame = Blame.COMMUNICATION
    # A crash is never a way of obeying a stop, unless we have aborted under its feet.
    crashed = end == "signalled" and rank.ready and not (rank.cut or rank.cut_off or rank.abort_at)
    if (
        blame != Blame.NONE
        and not crashed
        and not rank.unfinished
        and at >= reached_at(state, rank)
    ):
        blame = Blame.AFTER_STOP
    # A rank that went on to fail by itself did not do so where it was last seen.
    by_itself = end in ("raised", "exited", "signalled")
    is_by_its_launcher = _is_killed_by_its_launcher(state, rank)
    notes = death.notes if rank.killed_at is None and not is_by_its_launcher else ()
    if end == "stopped" and rank.told_late and rank.unwinding and not rank.unwinding.communication:
        notes = (f"was interrupted while it handled {rank.unwinding.summary}",)
    if end == "stopped" and is_by_its_launcher:
        notes = ("was killed in the stop, most likely by its launcher",)
    if rank.ended and (place := rank.ended.resumed_at) is not None:
        notes = (f"caught the stop's SystemExit and went back to its work at {place}; ended",)
    found = rank.found if state.stop and state.stop.reason in ("failure", "remote") else None
    return RankEnd(
        rank=state.number(index),
        pid=rank.pid,
        end=end,
        exit_code=failure.exit_code if failure else code,
        blame=blame,
        at=at + state.epoch,
        summary=failure.summary if failure else _exit_text(rank, end),
        traceback=failure.traceback if failure else "",
        notes=notes,
        stack=death.crash or (failure.frames if failure else () if by_itself else rank.last_seen),
        peak_memory=death.peak_memory,
        aborted=rank.spoiled or bool(rank.cut),
        host=state.rules.host,
        unfinished=end == "hung" and rank.unfinished == "own",
        where=failure.where if failure else "",
        handled=rank.ended.handled if rank.ended else None,
        parting=_parting(state, rank),
        left_at=rank.left.at + state.epoch if rank.left else 0.0,
        found=found.frames if found else (),
        was_waiting=bool(rank.wait_number if code == -SIGABRT else found and found.is_waiting),
        wait_before_abort=rank.last_wait if code == -SIGABRT or rank.is_aborted_by_torch else None,
    )


def _parting(state: State, rank: RankState) -> Sighting | None:
    """Every node gets each rank's, also after a success, so a large job's have no history."""
    if rank.left and state.others and state.size > _SMALL_JOB:
        return rank.left.sighting._replace(history={})
    return rank.left.sighting if rank.left else None


def reached_at(state: State, rank: RankState) -> float:
    """When the stop reached the user's code."""
    handled = rank.handled_at
    for cause in state.causes:
        if cause.kind == "signal" and handled is not None and cause.at - handled <= SAME_SIGNAL:
            return handled
    return float("inf") if rank.reached_at is None else rank.reached_at


def _code(rank: RankState) -> int:
    """One that is still there has outlived our SIGKILL."""
    return (rank.death.code or 0) if rank.death else -SIGKILL


def _classify(state: State, rank: RankState) -> tuple[End, Blame, Failure | None]:
    code, stop = _code(rank), state.stop
    killed = rank.killed_at is not None and code == -SIGKILL
    if rank.ended and rank.ended.interrupted:
        if rank.unfinished:
            return _UNFINISHED[rank.unfinished]
        return ("stopped", Blame.NONE, None) if rank.ended_in_stop else ("hung", Blame.OWN, None)
    # What was in flight in destroy counts only if the rank never got to say more.
    failure = rank.ended.failure if rank.ended else rank.unwinding if killed else None
    if failure:
        return (
            ("raised" if failure.traceback and not failure.exited else "exited"),
            Blame.OWN,
            failure,
        )
    if rank.unfinished and (code == 0 or killed):
        return _UNFINISHED[rank.unfinished]
    if rank.death and rank.death.code is None:
        return _without_a_word(rank)
    if code == 0:
        lost = state.rules.needs_results and not rank.ended
        return ("exited", Blame.OWN, None) if lost else ("finished", Blame.NONE, None)
    if killed:
        # With no stop, we kill only ranks that are all in teardown.
        is_early = stop is None or (rank.killed_at or 0) < stop.at
        # A world's own stop may have come before the job's.
        hung = is_early and not rank.ended and not (state.rules.is_world and rank.heard)
        return ("hung", Blame.OWN, None) if hung else ("killed", Blame.NONE, None)
    has_had_it = rank.signalled_at is not None or rank.heard
    has_left_its_loop = state.rules.is_world and rank.cooperates and rank.ended and code == -SIGTERM
    has_obeyed = (stop and -code == stop.signum and has_had_it) or has_left_its_loop
    if (has_obeyed and rank.ended_in_stop) or _is_killed_by_its_launcher(state, rank):
        return "stopped", Blame.NONE, None
    return ("signalled" if code < 0 else "exited"), Blame.OWN, None


def _is_killed_by_its_launcher(state: State, rank: RankState) -> bool:
    """Most likely, since it has had a signal to stop."""
    has_had_one = rank.signalled_at is not None or bool(rank.heard)
    is_anothers = state.rules.is_world and rank.killed_at is None
    return is_anothers and has_had_one and rank.ended_in_stop and _code(rank) == -SIGKILL


def _without_a_word(rank: RankState) -> tuple[End, Blame, None]:
    if rank.signalled_at is not None:  # its launcher's patience has ended
        return "killed", Blame.NONE, None
    return (
        ("finished", Blame.NONE, None)
        if rank.left or rank.has_called_exec
        else ("exited", Blame.OWN, None)
    )


def _exit_text(rank: RankState, end: End) -> str:
    code = _code(rank)
    if rank.death and rank.death.code is None:
        return _NO_WORD
    if rank.unfinished and end in ("hung", "stopped"):
        return UNFINISHED if end == "hung" else "NCCL work that another rank aborted"
    if end == "exited" and code == 0:
        return LOST_RESULT
    return f"signal {signals.name(-code)}" if code < 0 else f"exit code {code}"
