"""The exceptions and warnings of torch.multiprocessing, which callers catch and match."""

import logging
import pickle
import signal
import sys
from contextlib import suppress
from functools import partial

from .._policy.actions import Action, Kill, Send
from .._policy.blame import LOST_RESULT
from .._policy.outcome import UNFINISHED, Outcome, RankEnd
from .._policy.state import State
from .._policy.waits.verdicts import Hang
from .._report import causes, hang_text, last_screen, wording
from .._report.console import Console
from .._system import signals


def warn(action: Action, state: State, console: Console) -> None:
    """In torch's words, to its logger."""
    match action:
        case Kill(index):
            text = "Unable to shutdown process %s via SIGTERM , forcefully exiting via SIGKILL"
        case Send(index, signal.SIGTERM, "rank" | "group"):
            text = "Terminating process %s via signal SIGTERM"
        case _:
            return
    if state.stop and state.stop.reason == "failure":
        logger = logging.getLogger("torch.multiprocessing.spawn")
        console.submit(partial(logger.warning, text, state.ranks[index].pid))


def error_for(outcome: Outcome, state: State) -> BaseException | None:
    cause = outcome.cause
    if cause.kind == "success":
        return None
    if cause.kind == "timeout":
        timeout = state.rules.settings.timeout
        return TimeoutError(f"the job was stopped at its timeout of {timeout:g} s")
    if cause.kind == "hang" and cause.hang:
        return TimeoutError(_verdict(cause.hang, outcome, state))
    if cause.kind != "failure":
        rank = outcome.ranks[cause.rank or 0]
        return _of_rank(rank._replace(exit_code=-(cause.signum or signal.SIGTERM), traceback=""))
    rank = outcome.failures[0]
    own = _own_error(rank, state)
    if state.rules.needs_results and _is_skip(own):  # it stands, unless a peer has really failed
        peers = (each for each in outcome.failures if not _is_echo(each, state))
        errors = ((each, _own_error(each, state)) for each in peers)
        rank, own = next((each for each in errors if not _is_skip(each[1])), (rank, own))
        if _is_skip(own):
            return own
    error = _of_rank(rank)
    if own is not None:
        error.__cause__ = own
    return error


def _own_error(rank: RankEnd, state: State) -> BaseException | None:
    ended = state.ranks[rank.rank].ended
    if ended and ended.failure and ended.failure.pickled:
        with suppress(Exception):
            error = pickle.loads(ended.failure.pickled)
            return error if isinstance(error, BaseException) else None
    return None


def _is_echo(rank: RankEnd, state: State) -> bool:
    ended = state.ranks[rank.rank].ended
    return rank.end == "stopped" or bool(ended and ended.failure and ended.failure.communication)


def _is_skip(error: BaseException | None) -> bool:
    """Whether it is a test's skip or xfail."""
    names = [("_pytest.outcomes", "Skipped"), ("_pytest.outcomes", "XFailed")]
    names += [("unittest", "SkipTest")]
    return any(isinstance(error, getattr(sys.modules.get(at), name, ())) for at, name in names)


def _verdict(hang: Hang, outcome: Outcome, state: State) -> str:
    limit = state.rules.settings.hang_timeout
    why = "a deadlock" if hang.is_deadlock else f"a hang, with no operation for {limit:g} s"
    lines = [f"the job was stopped at {why}: {hang_text.summary(hang)}"]
    lines += (f"  {line}" for line in (*hang_text.waits_in_full(hang), *causes.of_history(hang)))
    return wording.inert("\n".join([*lines, *last_screen.stuck_errors(outcome)]))


def _of_rank(rank: RankEnd) -> BaseException:
    from torch.multiprocessing import ProcessExitedException, ProcessRaisedException

    index, lost = rank.rank, rank.summary == LOST_RESULT and not rank.exit_code
    code = rank.exit_code or int(not lost)
    error: BaseException
    if rank.traceback and rank.end == "raised":
        heading = f"\n\n-- Process {index} terminated with the following error:\n"
        error = ProcessRaisedException(heading + wording.inert(rank.traceback), index, rank.pid)
    else:
        name = signals.name(-code) if code < 0 else None
        how = f"signal {name}" if name else LOST_RESULT if lost else f"exit code {code}"
        if rank.unfinished:
            how += f", after {UNFINISHED}"
        if rank.traceback:
            how += f", after this error:\n{last_screen.error_behind_exit(rank)}"
        error = ProcessExitedException(
            f"process {index} terminated with {how}", index, rank.pid, code, name
        )
    for spelling in ("pid", "error_pid"):  # torch renamed the first to the second
        setattr(error, spelling, rank.pid)
    return error
