"""Tells a job's end by the ranks of its last world, and not by the wrappers above them.

Before Linux 6.15 we may not learn the exit status of such a rank. Its wrapper's then counts.
"""

from ..._system.signals import STOPS
from .. import blame
from ..outcome import Blame, Cause, Outcome, RankEnd
from ..state import RankState, State

_LAUNCHERS_EXIT = 30.0  # seconds


def of_job(job: State, launched: Outcome, now: float) -> Outcome:
    """`launched` has the ends of the processes that we started."""
    world = job.worlds.get(job.worlds_made)
    ends = _ends(job, world, now) if world else ()
    is_ours = any(rank.joined for rank in job.ranks) or not job.rules.is_command_line
    if job.rules.wraps and launched.ranks:
        return _of_command(job, world, launched, ends)
    if world is None or is_ours:
        return launched
    if not world.key:
        return _by_seat(job, world, launched, ends)
    # A script that launches its own ranks.
    is_explained = any(end.blame != Blame.NONE for end in ends) and _may_explain(
        world, job.ranks[0]
    )
    if job.size == 1 and (is_explained or not launched.failures):
        return _of_command(job, world, launched, ends)
    return launched


def _ends(job: State, world: State, now: float) -> tuple[RankEnd, ...]:
    """A failure that the job had outlived when it was stopped is not its cause."""
    ends = blame.judge_all(world._replace(epoch=job.epoch), now)
    is_stopped = job.stop and not _is_stopped_for_a_failure(job)
    since = job.monotonic(job.stop.at) - blame.SAME_SIGNAL if job.stop and is_stopped else 0
    pairs = zip(world.ranks, ends, strict=True)
    ends = tuple(
        _excused(end) if rank.death and rank.died_at < since else end for rank, end in pairs
    )
    return tuple(sorted(ends, key=lambda end: end.rank))


def _is_stopped_for_a_failure(job: State) -> bool:
    is_remote = job.stop is not None and job.stop.reason == "remote"
    is_anothers = is_remote and any(view.is_for_a_failure for view in job.others.values())
    return job.has_failed_first or is_anothers


def _excused(end: RankEnd) -> RankEnd:
    return end._replace(blame=Blame.NONE)


def _signals(job: State, world: State | None) -> tuple[Cause, ...]:
    """Those that somebody has sent to a rank, but not a launcher's answer to a rank's death.

    We may hear of that signal first. For a death without a word we have only our own time.
    """
    if world is None or job.causes:
        return ()
    silent = (rank for rank in world.ranks if rank.death and not (rank.ended or rank.heard))
    deaths = [rank.died_at for rank in silent if blame.is_blamed(world, rank)]
    return tuple(
        each
        for each in world.causes
        if each.kind == "signal"
        and not any(0 <= at - each.at <= blame.SAME_SIGNAL for at in deaths)
    )


def _of_command(
    job: State, world: State | None, launched: Outcome, ends: tuple[RankEnd, ...]
) -> Outcome:
    [command] = launched.ranks
    outcome = launched._replace(ranks=ends, wrappers=_with_errors(launched.failures))
    if job.stop and job.stop.reason != "failure":
        return outcome
    if not launched.failures:
        return outcome._replace(ranks=tuple(map(_excused, ends)), status=launched.exit_status)
    causes = _signals(job, world)
    if world and not _may_explain(world, job.ranks[0]):
        outcome, causes = outcome._replace(ranks=tuple(map(_excused, ends))), ()
    if not (causes or outcome.failures):
        text = f"the command ended with {command.summary}"
        causes = (Cause("command", command.at - job.epoch, text=text),)
    return outcome._replace(causes=causes, status=launched.exit_status)


def _may_explain(world: State, command: RankState) -> bool:
    """A guess, for words alone. A test may expect a failure, and a script may go on after one."""
    last = max(rank.died_at for rank in world.ranks)
    return not world.is_tested and command.died_at < last + _LAUNCHERS_EXIT


def _by_seat(job: State, world: State, launched: Outcome, ends: tuple[RankEnd, ...]) -> Outcome:
    """A shell can hide its rank's failure. A Python that we have launched answers for itself."""
    is_cut_short = job.stop or job.failed_at is not None or _hides_a_failure(job, world)
    inner = {end.rank: end if is_cut_short else _excused(end) for end in ends}
    ranks = tuple(_one(outer, inner.get(outer.rank)) for outer in launched.ranks)
    hidden = [outer for outer in launched.failures if outer not in ranks]
    causes = _signals(job, world) if is_cut_short else ()
    outcome = launched._replace(causes=causes, ranks=ranks, wrappers=_with_errors(hidden))
    is_unexplained = any(each.blame == Blame.OWN for each in launched.failures)
    return launched if is_unexplained and not (outcome.failures or causes) else outcome


def _hides_a_failure(job: State, world: State) -> bool:
    """Where every rank has had a signal of its own, as from `timeout`, the wrappers decide."""
    ranks = () if job.rules.watchdogs else world.ranks
    if all(any(signum in STOPS for signum, _ in rank.heard) for rank in ranks):
        return any(blame.is_own_error(rank.ended and rank.ended.failure) for rank in ranks)
    return any(rank.death and (rank.death.code or blame.has_failed(world, rank)) for rank in ranks)


def _one(outer: RankEnd, inner: RankEnd | None) -> RankEnd:
    if inner is None:
        return outer
    if outer.end == "finished" and inner.blame == Blame.OWN:
        return inner._replace(is_hidden=True)
    if outer.blame != Blame.OWN:
        return inner
    is_first = outer.at < inner.at and inner.blame >= Blame.AFTER_STOP
    if is_first or (inner.blame == Blame.NONE and inner.end not in ("stopped", "killed")):
        return outer
    if inner.exit_code is None:  # only its wrapper knows
        return outer._replace(at=inner.at, pid=inner.pid)
    return inner._replace(exit_code=outer.exit_code) if inner.end in ("raised", "exited") else inner


def _with_errors(wrappers: list[RankEnd]) -> tuple[RankEnd, ...]:
    """Nobody else prints their tracebacks."""
    return tuple(each for each in wrappers if each.end == "raised")
