"""The JSON report. docs/report.md describes each field."""

import os
from collections.abc import Sequence
from contextlib import suppress

from .._policy.outcome import Outcome, RankEnd
from .._policy.waits.verdicts import Wait
from .._protocol.sightings import UNKNOWN_SIZE
from .._system import signals
from .._system.errors import UsageError
from . import last_screen, notices, wording
from .console import Console
from .milestones import Milestones

FORMAT_VERSION = 1


def check(path: str | None) -> None:
    """Refuse a path that cannot be written, leaving any earlier report as it is."""
    if path is None:
        return
    if os.path.exists(path) and not os.path.isfile(path):
        raise UsageError(f"cannot write the report to {path}: it is not a regular file")
    try:
        open(draft := _draft(path), "x").close()
        os.unlink(draft)
    except OSError as error:
        raise UsageError(f"cannot write the report to {path}: {error.strerror}") from None


def earlier_attempt(outcome: Outcome, milestones: Milestones) -> dict[str, object]:
    first = outcome.failures[0].traceback if outcome.cause.kind == "failure" else ""
    if not first and (hang := outcome.cause.hang) and hang.handling:
        first = hang.handling[0][1].traceback
    return {
        "cause": _cause(outcome),
        "exit_status": outcome.exit_status,
        "traceback": wording.clipped(first) or None,
        "picture": _picture(milestones),
        "times": milestones.times,
    }


def write(
    path: str | None,
    outcome: Outcome,
    milestones: Milestones,
    console: Console,
    restarts: int = 0,
    attempts: Sequence[dict[str, object]] = (),
) -> None:
    if path is None:
        return
    import json

    draft = _draft(path)
    try:
        with open(draft, "x") as file:
            document = {**_document(outcome, milestones, restarts), "attempts": attempts}
            json.dump(document, file, indent=2)
            file.write("\n")
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, os.path.realpath(path))
    except OSError as error:  # the job's own result matters more
        console.say(f"warning: could not write the report to {path}: {error.strerror}")
        with suppress(OSError):
            os.unlink(draft)


def _draft(path: str) -> str:
    return os.path.join(os.path.dirname(os.path.realpath(path)), f".report-{os.urandom(6).hex()}")


def _document(outcome: Outcome, milestones: Milestones, restarts: int) -> dict[str, object]:
    return {
        "format_version": FORMAT_VERSION,
        "exit_status": outcome.exit_status,
        "restarts": restarts,
        "cause": _cause(outcome),
        "picture": _picture(milestones),
        "ranks": [_rank(rank, rank.rank in outcome.latecomers) for rank in outcome.ranks],
        "times": milestones.times,
        "stragglers": [each._asdict() for each in outcome.stragglers],
        "leftovers": [each._asdict() for each in outcome.leftovers],
        "survivors": [each._asdict() for each in outcome.survivors],
        "nodes_with_survivors": outcome.nodes_with_survivors,
        "gpus": [each._asdict() for each in outcome.gpus],
    }


def _picture(milestones: Milestones) -> str | None:
    return wording.clipped(notices.in_full(*milestones.shown), 64_000) if milestones.shown else None


def _cause(outcome: Outcome) -> dict[str, object]:
    cause, hang = outcome.cause, outcome.cause.hang
    return {
        "kind": cause.kind,
        "rank": cause.rank,
        "signal": signals.name(cause.signum) if cause.signum else None,
        "text": last_screen.headline(outcome),
        **(
            {"deadlock": hang.is_deadlock, "waits": list(map(wait_fields, hang.waits))}
            if hang
            else {}
        ),
    }


def wait_fields(wait: Wait) -> dict[str, object]:
    each = wait.operation
    return {
        "ranks": wait.ranks,
        "awaited": wait.awaited,
        "operation": each.name or None,
        "backend": each.group.backend or None,
        "group": each.group.name,
        "number": each.number,
        "peer": each.peer,
        "bytes": None if each.size == UNKNOWN_SIZE else each.size,
        "differs": wait.differs,
        "called_at": each.where or wait.where or None,
        "blocked_at": wait.where if wait.blocked else None,
        "seconds": round(wait.seconds, 1),
    }


def _rank(rank: RankEnd, is_late: bool) -> dict[str, object]:
    traceback = rank.traceback or (rank.handled.traceback if rank.handled else "")
    return {
        "rank": rank.rank,
        "host": rank.host or None,
        "pid": rank.pid,
        "end": rank.end,
        "exit_code": rank.exit_code,
        "ended_at": rank.at or None,
        "aborted": rank.aborted,
        "peak_memory": rank.peak_memory,
        "traceback": wording.clipped(traceback, 64_000) or None,
        "stack": [frame._asdict() for frame in rank.stack or (rank.found * is_late)],
        "notes": rank.notes,
    }
