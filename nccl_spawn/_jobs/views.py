"""The records of `nccl-jobs` as text. Every string goes in as Text, so none is read as markup."""

import sys
from collections import Counter
from collections.abc import Iterable, Sequence

from rich.console import Console, Group, RenderableType
from rich.text import Text

from .._policy.outcome import Straggler
from .._report import hang_text, wording
from .listing import Record

_UNLIMITED = 10_000
_COLOURS = {
    "moving": "green",
    "deadlocked": "bold red",
    **dict.fromkeys(["stalled", "paused", "stopping", "not answering"], "yellow"),
}
_NO_PICTURE = {
    "starting": "it has no ranks yet, or not all. It may be waiting for other nodes",
    "stopping": "its ranks or its launcher are gone",
    "paused": "its launcher is paused",
}


def console() -> Console:
    """A pipe gets whole lines, and no colour."""
    is_terminal = sys.stdout.isatty()
    return Console(force_terminal=is_terminal, width=None if is_terminal else _UNLIMITED)


def duration(seconds: float | None) -> str:
    if seconds is None:
        return "?"
    for size, unit, part, part_unit in [(86400, "d", 3600, "h"), (3600, "h", 60, "m")]:
        if seconds >= size:
            return f"{seconds // size:.0f}{unit}{seconds % size // part:02.0f}{part_unit}"
    return (
        f"{seconds // 60:.0f}m{seconds % 60 // 1:02.0f}s" if seconds >= 60 else f"{int(seconds)}s"
    )


def _text(value: object, style: str = "") -> Text:
    return Text("?" if value is None else wording.printable(str(value), 2000), style)


def _table(headings: Sequence[str], rows: Iterable[Sequence[object]], width: int) -> RenderableType:
    """Only the last column gives way, until it has no more to give."""
    cells = [[each if isinstance(each, Text) else _text(each) for each in row] for row in rows]
    cells.insert(0, [Text(each, "bold") for each in headings])
    sizes = [max(cell.cell_len for cell in column) for column in zip(*cells, strict=True)]
    lines = []
    for row in cells:
        for cell, size in zip(row[:-1], sizes, strict=False):
            cell.align("left", size)
        lines.append(line := Text("  ").join(row))
        line.truncate(width, overflow="ellipsis")
    return Text("\n").join(lines)


def _state(job: Record) -> Text:
    state, rate = job["state"], job["operations_per_second"]
    detail = f" for {duration(job['idle'])}" * (state in ("stalled", "deadlocked"))
    if state == "moving" and rate is not None:
        detail = f", {rate:.0f} ops/s" if rate >= 10 else f", {rate:.2g} ops/s"
    return _text(state + detail, _COLOURS.get(state, ""))


def job_table(jobs: Sequence[Record], width: int) -> RenderableType:
    if not jobs:
        return Text("no jobs are running")
    per_pid = Counter(job["pid"] for job in jobs)
    users = ["user"] * (len({job["user"] for job in jobs}) > 1)
    rows = (
        (
            job["id"] if per_pid[job["pid"]] > 1 else job["pid"],
            *map(job.get, users),
            duration(job["age"]),
            job["nprocs"],
            job["restarts"],
            ",".join(map(str, job["gpus"])) or "-",
            _state(job),
            job["command"],
        )
        for job in jobs
    )
    headings = ["pid", *users, "age", "ranks", "restarts", "GPUs", "state", "command"]
    return _table([each.upper() for each in headings], rows, width)


def _figures(each: Record) -> list[str]:
    if each["memory"] is None:
        return [each["pid"] or "-", "-", "-"]
    return [each["pid"], wording.size(each["memory"]), f"{each['cpu']:.0f}%"]


def _share(share: float | None) -> str:
    return "-" if share is None else f"{share:.0%}"


def job_in_full(job: Record, width: int, picture_first: bool = False) -> RenderableType:
    """Where the text is cut to the screen, many ranks must not push the picture off it."""
    places = {"logs": job["log_folder"], "output": job["output"]}
    head = [job_table([job], width)]
    head += (_text(f"{name}: {place}") for name, place in places.items() if place)
    head += (_text(hang_text.straggler(Straggler(**each), True)) for each in job["stragglers"])
    if job["processes"]:
        figures = _table(["PID", "MEMORY", "CPU"], map(_figures, job["processes"]), width)
    else:
        rows = (
            (r["rank"], *_figures(r), _share(r["waiting"]), r["end"] or r["where"] or "-")
            for r in job["ranks"]
        )
        figures = _table(["RANK", "PID", "MEMORY", "CPU", "WAITS", "AT"], rows, width)
    why = _NO_PICTURE.get(job["state"], "its launcher does not answer")
    picture = Text(wording.inert(job["picture"] or f"no picture: {why}"))
    if not job["processes"] and not job["ranks"]:
        return Group(*head, "", picture)
    first, second = (picture, figures) if picture_first else (figures, picture)
    return Group(*head, "", first, "", second)


def gpu_table(gpus: Sequence[Record], width: int) -> RenderableType:
    if not gpus:
        return Text("there is no GPU device file, such as /dev/nvidia0")
    rows: list[Sequence[object]] = []
    for gpu in gpus:
        for each in gpu["processes"]:
            job = _text("orphan", "bold red") if each["orphan"] else each["job"] or "-"
            age = duration(each["age"])
            rows.append((gpu["gpu"], each["pid"], each["user"], age, job, each["command"]))
        rows += [(gpu["gpu"], *"----", "(none that you may see)")] * (not gpu["processes"])
    return _table(["GPU", "PID", "USER", "AGE", "JOB", "COMMAND"], rows, width)
