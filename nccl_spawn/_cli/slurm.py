"""What we ask of SLURM's controller."""

import os
import re
import subprocess
import time
from collections.abc import Callable

from .._policy.state import Limits
from .._report import wording
from .._system.process import Process, ancestors

_PATIENCE = 10.0
_SHELLS = ("sh", "bash", "dash", "zsh")


class _Refusal(Exception):
    """By SLURM, or for want of its programs, as in a container."""


def job_id() -> str:
    """In an array, the plain id of one element stands for all of them."""
    array = [os.environ.get(f"SLURM_ARRAY_{part}_ID", "") for part in ("JOB", "TASK")]
    return "_".join(array) if all(array) else os.environ["SLURM_JOB_ID"]


def _ask(*argv: str) -> str:
    try:
        done = subprocess.run(
            argv, capture_output=True, timeout=_PATIENCE, stdin=subprocess.DEVNULL
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise _Refusal(str(error)) from None
    if done.returncode:
        raise _Refusal(os.fsdecode(done.stderr).strip() or f"{argv[0]} has failed")
    return os.fsdecode(done.stdout)


def _field(pattern: str, *argv: str) -> "re.Match[str] | None":
    try:
        return re.search(pattern, _ask("scontrol", "show", *argv), re.M)
    except _Refusal:
        return None


def limits(job: str) -> Limits:
    wait = _field(r"^KillWait\s*= (\d+)", "config")
    clock = r"(?:(\d+)-)?(\d+):(\d+):(\d+)"
    ends_at = None
    if wait and (times := _field(f"RunTime={clock} TimeLimit={clock}", "job", job)):
        units = (-86400, -3600, -60, -1, 86400, 3600, 60, 1)
        left = sum(int(n) * unit for n, unit in zip(times.groups("0"), units, strict=True))
        ends_at = time.monotonic() + left
    elif (end := os.environ.get("SLURM_JOB_END_TIME", "")).isdecimal():
        ends_at = time.monotonic() + int(end) - time.time()
    return Limits(int(wait[1]) if wait else None, ends_at)


def requeue(job: str, say: Callable[[str], None]) -> None:
    """SLURM would also requeue a job that has just been cancelled."""
    try:
        state = re.search(r"JobState=(\w+)", _ask("scontrol", "show", "job", job))
        if not state or state[1] != "RUNNING":
            raise _Refusal(f"it is {state[1].lower() if state else 'gone'}")
        _ask("scontrol", "requeue", job)
    except _Refusal as error:
        say(f"SLURM job {job} could not be requeued: {wording.printable(str(error))}")
    else:
        say(f"SLURM job {job} is requeued")


def warn_of_a_shell(warn: Callable[[str], None]) -> None:
    """SLURM signals the task, and ends the step when that has died."""
    pid = os.environ.get("SLURM_TASK_PID", "")
    if pid.isdecimal() and os.environ.get("SLURM_PROCID") == "0":
        task = Process.of(int(pid))
        if (shell := os.path.basename(task.argv()[0])) in _SHELLS and task in ancestors(
            Process.of(os.getpid())
        ):
            warn(
                f"srun's task is {shell}, so SLURM's signals may end the job before its save. "
                "Start nccl-spawn there with exec, and with no pipe"
            )


def warn_of_one_cpu(nprocs: int, warn: Callable[[str], None]) -> None:
    is_one = os.environ.get("SLURM_CPUS_ON_NODE") == "1" or len(os.sched_getaffinity(0)) == 1
    if is_one and nprocs > 1:
        warn(f"{nprocs} ranks have one CPU between them; ask SLURM for more with --cpus-per-task")
