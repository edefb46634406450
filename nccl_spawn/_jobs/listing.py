"""What `nccl-jobs` reports, as the data that --json prints. docs/jobs.md describes each field."""

import os
import pwd
import re
import shlex
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

import psutil

from .._protocol import visits
from .._system import device_files
from .._system.process import Process
from .asking import Summary
from .finding import Found, is_paused

Record = dict[str, Any]

_PICTURE_WAIT = 5.0  # another node's part can take 2 s
_CPU_OVER = 0.25
_UP_TO_PROGRAM = re.compile(r"^(nccl_spawn supervisor: )?(\S*/)?(\S+ (-m |\S*/)nccl[-_]spawn )?")


def user_name(uid: int) -> str:
    with suppress(KeyError):
        return pwd.getpwuid(uid).pw_name
    return str(uid)


def job(found: Found) -> Record:
    launcher, said = found.id.launcher, found.summary or _from_outside(found)
    ranks = list(said.live_ranks.values())
    if is_paused(launcher) or (ranks and all(is_paused(Process.of(pid)) for pid in ranks)):
        said = said._replace(state="paused", operations_per_second=None)
    gpus = device_files.minors() and device_files.holders(members(found))
    return {
        "id": str(found.id),
        "pid": launcher.pid,
        "user": user_name(found.uid),
        "state": said.state,
        "operations_per_second": said.operations_per_second,
        "idle": said.idle,
        "age": said.age,
        "nprocs": said.nprocs,
        "restarts": said.restarts,
        "gpus": sorted(gpus),
        "command": said.command,
    }


def members(found: Found) -> set[int]:
    """By the marker alone, which is far quicker than a sweep's scan."""
    pids = psutil.pids()
    marked = {process.pid for tree in found.trees() for process in tree.marked(pids)}
    return marked.union(found.summary.live_ranks.values() if found.summary else ())


def _from_outside(found: Found) -> Summary:
    launcher, said = found.id.launcher, Summary()
    if label := max((guard.label for guard in found.guards), default=None):
        said = Summary(nprocs=label.nprocs, restarts=label.restarts)
    if not (now := launcher.stat()):
        return said._replace(state="stopping", command="(its launcher is dead)")
    with suppress(psutil.Error):
        process = psutil.Process(launcher.pid)
        words = [process.name()] if now.state == "D" else process.cmdline()  # which could block
        command = _UP_TO_PROGRAM.sub("", " ".join(words))[: visits.LONGEST_COMMAND]
        return said._replace(age=round(time.time() - process.create_time(), 1), command=command)
    return said


def close_up(found: Found, word: bytes = visits.SHOW) -> Record:
    began = time.monotonic()
    pids = found.summary.live_ranks.values() if found.summary else members(found)
    meters = _start_meters(pids)
    answer: Record = (found.summary and found.ask(word, _PICTURE_WAIT)) or {}
    found = found._replace(summary=Summary.of(answer) or found.summary)
    time.sleep(max(0.0, began + _CPU_OVER - time.monotonic()))
    said = found.summary or Summary()
    local = dict(enumerate(said.pids, said.first_rank))
    views = {each["rank"]: each for each in answer.get("views", ())}
    blank: Record = {"end": None, "where": None, "waiting": None, "stack": []}
    ranks = [
        {"rank": rank, **_figures(local.get(rank), meters), **blank, **views.get(rank, {})}
        for rank in sorted({*local, *views})
    ]
    return {
        **job(found),
        "log_folder": said.log_folder,
        "output": _output(found.id.launcher.pid),
        "ranks": ranks,
        "processes": [] if found.summary else [_figures(pid, meters) for pid in sorted(meters)],
        "waits": answer.get("waits", []),
        "stragglers": answer.get("stragglers", []),
        "picture": answer.get("picture"),
    }


def _start_meters(pids: Iterable[int]) -> dict[int, psutil.Process]:
    meters = {}
    for pid in pids:
        with suppress(psutil.Error):
            meters[pid] = psutil.Process(pid)
            meters[pid].cpu_percent()
    return meters


def _figures(pid: int | None, meters: dict[int, psutil.Process]) -> Record:
    if pid in meters:
        with suppress(psutil.Error):
            process = meters[pid]
            return {"pid": pid, "memory": process.memory_info().rss, "cpu": process.cpu_percent()}
    return {"pid": pid, "memory": None, "cpu": None}


def _output(pid: int) -> str | None:
    with suppress(OSError):
        target = os.readlink(f"/proc/{pid}/fd/2")
        return target if target.startswith("/") else None  # and not a pipe
    return None


def gpus(jobs: Iterable[Found]) -> list[Record]:
    minors = device_files.minors()
    held = device_files.holders(psutil.pids()) if minors else {}
    trees = ((found, tree) for found in jobs for tree in found.trees()) if held else ()
    # The oldest come first, so a job inside a job has the last word on its own processes.
    ours = {process.pid: str(found.id) for found, tree in trees for process in tree.members()}
    holders = set().union(*held.values())
    described = {pid: each for pid in holders if (each := _holder(pid, ours.get(pid), holders))}
    return [
        {
            "gpu": minor,
            "processes": [
                described[pid] for pid in sorted(held.get(minor, ())) if pid in described
            ],
        }
        for minor in minors
    ]


def _holder(pid: int, job_id: str | None, holders: set[int]) -> Record | None:
    with suppress(psutil.Error, OSError):
        process = psutil.Process(pid)
        is_stuck = process.status() == psutil.STATUS_DISK_SLEEP
        return {
            "pid": pid,
            "user": user_name(process.uids().effective),
            "job": job_id,
            "orphan": job_id is None and _is_orphan(process, holders),
            "age": round(time.time() - process.create_time(), 1),
            "command": process.name() if is_stuck else shlex.join(process.cmdline()),
        }
    return None


def _is_orphan(process: psutil.Process, holders: set[int]) -> bool:
    """Whether its parent has died, or is an orphan that holds a GPU too."""
    if (parent := process.parent()) is None:
        return False
    session = os.getsid(process.pid)
    if session == os.getsid(parent.pid):  # also the first process of a container, with its child
        return parent.pid in holders and _is_orphan(parent, holders)
    # It is born in its parent's session, so unless it has made its own it has been adopted.
    return session != process.pid or parent.pid == 1 or parent.name() == "systemd"
