"""Tells a finished job's story from its JSON report, of this release or an earlier one."""

import json
import textwrap
import time
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from .._policy.outcome import Straggler
from .._protocol.messages import Frame
from .._report import hang_text, json_file, stacks, wording
from .._system.errors import UsageError
from .listing import Record

_LARGEST = 1 << 30
_PLACES = 8


def read(path: str) -> tuple[Record, str]:
    """Return the report, and its story."""
    name = wording.printable(path)
    try:
        with open(path, "rb") as file:
            if len(data := file.read(_LARGEST + 1)) > _LARGEST:
                raise UsageError(f"{name} is over 1 GiB, and so no report")
        report = json.loads(data)
        if (version := report["format_version"]) > json_file.FORMAT_VERSION:
            raise UsageError(f"{name} has format {version}, which needs a newer nccl_spawn")
        return report, wording.inert("\n".join(_story(report)))
    except OSError as error:
        raise UsageError(f"{name} is neither a job nor a readable file: {error.strerror}") from None
    except UsageError:
        raise
    except (ValueError, LookupError, TypeError, AttributeError, OverflowError, RecursionError):
        raise UsageError(f"{name} is not a whole report of nccl_spawn's") from None


def _story(report: Record) -> Iterator[str]:
    attempts = [*report.get("attempts", ()), report]
    for number, attempt in enumerate(attempts, 1):
        times = [at for at in attempt["times"].values() if at]
        span = (
            f"{_clock(min(times))}, for {max(times) - min(times):.1f} s" if times else "at no time"
        )
        yield f"attempt {number} of {len(attempts)}: {span}, exit status {attempt['exit_status']}"
        parts = [attempt["cause"]["text"], *_details(attempt)]
        yield textwrap.indent("\n".join(each.rstrip("\n") for each in parts), "  ")


def _clock(at: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(at))


def _details(attempt: Record) -> Iterator[str]:
    picture, ranks = attempt.get("picture"), attempt.get("ranks", ())
    for each in attempt.get("stragglers", ()):
        yield hang_text.straggler(Straggler(*map(each.get, Straggler._fields)), with_host=True)
    if picture:
        yield picture
    else:
        yield from map(_wait, attempt["cause"].get("waits", ()))
    if attempt.get("traceback"):
        yield attempt["traceback"]
    alike = defaultdict(list)
    for rank in ranks:
        alike[_end(rank, with_stack=not picture)].append(rank["rank"])
    # The cause last, as on the screen.
    ends = sorted(alike.items(), key=lambda pair: attempt["cause"]["rank"] in pair[1])
    if left_out := [rank for _, numbers in ends[:-_PLACES] for rank in numbers]:
        yield f"{wording.ranks(left_out)}: see the file"
    yield from (f"{wording.ranks(numbers)}{text}" for text, numbers in ends[-_PLACES:])
    for name, verb in {"leftovers": "had to be ended", "survivors": "outlived SIGKILL"}.items():
        for each in attempt.get(name, ()):
            yield f"pid {each['pid']} {verb}: {wording.printable(each['command'])}"
    for gpu in attempt.get("gpus", ()):
        yield wording.gpu(gpu["number"], gpu["state"], gpu["detail"])


def _wait(wait: Record) -> str:
    who, whom = wording.ranks(wait["ranks"]), wording.ranks(wait["awaited"])
    return (
        f"{who} waited for {whom} in {wait['operation'] or 'a collective'} at {wait['called_at']}"
    )


def _end(rank: dict[str, Any], with_stack: bool) -> str:
    host = f" on {rank['host']}" if rank.get("host") else ""
    code = f", exit code {rank['exit_code']}" if rank["exit_code"] else ""
    lines = [f"{host}: {rank['end'].replace('_', ' ')}{code}", *rank["notes"]]
    if rank["traceback"]:
        lines.append(rank["traceback"])
    elif rank["stack"] and (with_stack or rank["end"] == "signalled"):
        lines.append(stacks.render([Frame(**each) for each in rank["stack"]], with_source=False))
    return "\n".join(lines)
