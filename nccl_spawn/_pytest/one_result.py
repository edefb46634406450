"""Makes one result of what the ranks of a test have reported, and of how their job has ended.

Warnings and record_property carry over; record_testsuite_property and --setup-show do not. Skipped
subtests are left out, and unittest.expectedFailure wants every rank to fail.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import pytest

from .._policy.outcome import Blame, Outcome
from .._report import last_screen, wording
from .trials import Trial

Report = Any  # a TestReport, with its `rank`, `subtest`, the time `at`, and whose `echo` it is


def reports_of(trial: Trial, nprocs: int) -> list[Report]:
    """The earliest first."""
    reports = []
    for rank in range(nprocs):
        for record in trial.records(rank, "reports"):
            if isinstance(record["longrepr"], list):
                record["longrepr"] = tuple(record["longrepr"])
            record = {"at": float("inf"), "echo": None, **record, "rank": rank}
            reports.append(pytest.TestReport._from_json(record))
    return sorted(reports, key=lambda report: report.at)


def _is_strict_pass(report: Report) -> bool:
    return isinstance(report.longrepr, str) and report.longrepr.startswith("[XPASS(strict)]")


def choose(reports: Sequence[Report], outcome: Outcome) -> Report | None:
    """The report that stands for the test. None: the way in which the job ended is the failure."""
    own = [each for each in reports if not each.echo]
    if failed := [each for each in own if each.failed and not _is_strict_pass(each)]:
        return _with_the_others(failed, reports, outcome)
    if skipped := [each for each in own if each.skipped]:
        return (
            skipped[0] if _follows_from({each.rank for each in skipped}, reports, outcome) else None
        )
    if outcome.cause.kind != "success" or not all(_has_ended(r.rank, own) for r in outcome.ranks):
        return None
    return next(each for each in reversed(own) if each.when == "call")


def _has_ended(rank: int, reports: Sequence[Report]) -> bool:
    return any(each.rank == rank and each.when == "teardown" for each in reports)


def _follows_from(left: set[int], reports: Sequence[Report], outcome: Outcome) -> bool:
    """Whether nothing went wrong but that these ranks left their peers waiting."""
    cause, xfailed = outcome.cause, {each.rank for each in reports if hasattr(each, "wasxfail")}
    if cause.kind == "hang":
        return bool(cause.hang and not left.isdisjoint(cause.hang.gone))
    crashed = (
        rank
        for rank in outcome.failures
        if rank.blame == Blame.OWN and not (rank.end == "raised" and rank.rank in xfailed)
    )
    return cause.kind in ("success", "failure") and not any(crashed)


def _with_the_others(failed: list[Report], reports: Sequence[Report], outcome: Outcome) -> Report:
    alike = defaultdict(list)
    for report in failed:
        error = str(getattr(report.longrepr, "reprcrash", report.longrepr))
        alike[report.when, report.subtest, error].append(report)
    first, *others = alike.values()
    lines = [f"{_who(first)} failed"]
    accounted = {each.rank for each in failed}
    echoes = {each.rank for each in reports if each.echo} - accounted
    for rank in outcome.failures:
        if rank.rank not in accounted | echoes and rank.blame != Blame.COMMUNICATION:
            lines.append(f"rank {rank.rank} also ended with {wording.printable(rank.summary)}")
    if echoes:
        lines.append(f"{wording.ranks(echoes)} lost contact or had to be stopped")
    parts = [("nccl_spawn", "; ".join(lines))]
    parts += [(f"{_who(each)} also failed", each[0].longreprtext) for each in others]
    report = first[0]
    if crash := getattr(report.longrepr, "reprcrash", None):
        crash.message = f"{_who(first)}: {crash.message}"
        for title, text in parts:
            report.longrepr.addsection(title, text)
    else:
        report.longrepr = "\n".join([report.longreprtext, *map(": ".join, parts)])
    return report


def _who(alike: list[Report]) -> str:
    who = wording.ranks({each.rank for each in alike})
    part = "teardown" if alike[0].when == "teardown" else alike[0].subtest
    return f"{who} (in {wording.printable(part)})" if part else who


def account(reports: Sequence[Report], outcome: Outcome, transcript: str) -> str:
    """Of a test that has failed with no error of a rank's own."""
    if outcome.cause.kind == "success":
        early = (each.rank for each in outcome.ranks if not _has_ended(each.rank, reports))
        return f"{wording.ranks(early)} exited before the end of the test"
    headline = wording.inert(last_screen.headline(outcome))
    lines = [headline, *(line for line in transcript.split("\n") if line != headline)]
    if skipped := {each.rank for each in reports if each.skipped and not each.echo}:
        lines.append(f"{wording.ranks(skipped)} had skipped or xfailed")
    return "\n".join(lines)


def places(reports: Sequence[Report]) -> str:
    """Where each rank was when it was stopped."""
    stopped = sorted((each.rank, each.where) for each in reports if each.echo)
    return "".join(f"\nrank {rank} was at {wording.printable(where)}" for rank, where in stopped)
