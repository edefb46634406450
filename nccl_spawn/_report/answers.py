"""What a job tells `nccl-jobs`. docs/jobs.md describes the fields that it passes on."""

import os
import shlex
from typing import NamedTuple

from .._policy.actions import Show
from .._policy.condition import Condition
from .._policy.outcome import Outcome
from .._policy.state import RankView, State
from .._protocol import frames, visits
from . import json_file, last_screen, notices, picture, wording

_MOST_SURVIVORS = 32


class Facts(NamedTuple):
    """What only the front end knows."""

    command: tuple[str, ...] = ()
    is_command: bool = False  # the launcher is our command line, and ends with the job
    log_folder: str | None = None


def encode(answer: dict[str, object]) -> bytes:
    import json

    return json.dumps(answer).encode() + b"\n"


def summary(facts: Facts, state: State, now: Condition, monotonic: float) -> dict[str, object]:
    program, *arguments = facts.command or [""]
    pids = {state.number(i): rank.pid if rank.alive else None for i, rank in enumerate(state.ranks)}
    first = min(pids, default=state.first_rank or 0)
    return {
        "state": now.state,
        "idle": None if now.idle is None else round(now.idle, 1),
        "operations_per_second": None if now.rate is None else round(now.rate, 2),
        "age": round(monotonic - state.started, 1),
        "nprocs": state.rules.nprocs or len(pids),
        "restarts": state.restarts,
        "command": shlex.join([os.path.basename(program), *arguments])[: visits.LONGEST_COMMAND],
        "log_folder": facts.log_folder,
        "is_command": facts.is_command,
        "first_rank": first,
        "pids": list(map(pids.get, range(first, max(pids, default=-1) + 1))),
    }


def with_picture(job: dict[str, object], show: Show | None, state: State) -> dict[str, object]:
    if show is None:
        return job
    lines = [notices.heading(show, state), picture.draw(show.views, show.hang)]
    unheard = (n for n, view in state.others.items() if view.pictured < state.picture.wanted)
    lines += (f"  node {n} has not answered" for n in unheard if not state.others[n].end)
    return {
        **job,
        "picture": "\n".join(lines),
        "waits": list(map(json_file.wait_fields, show.hang.waits)),
        "stragglers": [each._asdict() for each in state.stragglers],
        "views": list(map(_rank, show.views)),
    }


def _rank(view: RankView) -> dict[str, object]:
    stack = view.stack.frames if view.stack else ()
    return {
        "rank": view.standing.rank,
        "end": view.end and view.end.end,
        "where": frames.where(stack) or None,
        "waiting": None if view.waiting is None else round(view.waiting, 2),
        "stack": [frame._asdict() for frame in frames.without_launcher(stack)],
    }


def ending(outcome: Outcome) -> dict[str, object]:
    survivors = outcome.survivors[:_MOST_SURVIVORS]
    lost = [f"{c.text}, and its ranks may live on" for c in outcome.causes if c.kind == "lost"]
    lost += (f"processes have outlived SIGKILL on node {n}" for n in outcome.nodes_with_survivors)
    return {
        "doubts": [each[:200] for each in lost[:_MOST_SURVIVORS]],
        "exit_status": outcome.exit_status,
        "text": wording.clipped(last_screen.headline(outcome), 1000),
        "survivors": [each._replace(command=each.command[:200])._asdict() for each in survivors],
        "gpus": [each._asdict() for each in outcome.gpus],
    }
