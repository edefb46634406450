"""Compares the launcher and its simulation with real hardware. Run it as scripts/check-gpu.

It runs the tests marked gpu, one at a time, and then an experiment for each assumption that the
simulation's README marks S. It prints both as Markdown, within 8 minutes.

The status is 0 if the tests pass, 1 if one fails or time runs out, and 77 if there is no suitable
GPU. Hardware that differs from the simulation is a finding. With --sim it is a failure.
"""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

import psutil

from harness import (
    CLI,
    ROOT,
    Job,
    hardware,
    is_alive,
    simulation,
    until,
    workload_file,
)

SKIPPED = 77
LIMIT, TESTS_LIMIT, EXPERIMENT_LIMIT, EXIT_WAIT = 455, 280, 40, 5  # seconds
NOT_RUN = "not run: out of time"
NEEDED = {"torch": "torch", "pytest": "pytest", "pytest_timeout": "pytest-timeout"}
NEEDED |= {"setproctitle": "setproctitle", "cloudpickle": "cloudpickle", "numpy": "numpy"}
NEEDED |= {"safetensors": "safetensors"}


class Assumption(NamedTuple):
    """The row of the simulation's README, the function of assumptions.py, and what it gives."""

    row: str
    experiment: str
    situation: str
    simulated: tuple[str, ...]
    nprocs: int = 2


WRONG, UNTIL_RESET = ("a wrong value, no error",), ("hangs, and after the graph's reset returns",)
ASSUMPTIONS = [
    Assumption(
        "S1", "release_before_abort_returns", "Abort of a stuck read", ("the read returns first",)
    ),
    Assumption("S2", "value_after_abort", "What that read gives", WRONG),
    Assumption("S3", "groups_one_by_one", "Two stuck groups, aborted in turn", ("hangs",)),
    Assumption("S4", "groups_through_torch", "The same by `_abort_process_group()`", ("hangs",)),
    Assumption("S5", "groups_at_once", "The same on a thread each", ("returns",)),
    Assumption(
        "S6",
        "first_collective",
        "First collective after eager init, aborted",
        ("raises DistBackendError",),
    ),
    Assumption(
        "S7",
        "destroy_after_the_peers_abort",
        "Abort and destroy, after the peer's abort",
        ("hangs",),
    ),
    Assumption(
        "S8",
        "report_after_the_peers_abort",
        "The report of the peer's abort",
        ("imports on a thread of torch's",),
    ),
    Assumption("S9", "destroy_alone", "Destroy on one rank only", ("returns",)),
    Assumption(
        "S10",
        "abort_behind_destroy",
        "Destroy behind a stuck collective, then abort",
        ("destroy hangs, abort hangs",),
    ),
    Assumption(
        "S11", "exit_with_a_stuck_collective", "Exit behind a stuck collective", ("hangs", "exits")
    ),
    Assumption("S12", "neighbour", "The next rank's read, after an abort", WRONG, nprocs=3),
    Assumption("S13", "destroy_with_a_graph", "Destroy with a live graph", UNTIL_RESET),
    Assumption("S14", "abort_with_a_graph", "Abort with a live graph", UNTIL_RESET),
    Assumption(
        "S15",
        "synchronize_in_a_capture",
        "Another thread synchronizes in a capture",
        ("the capture fails",),
    ),
    Assumption(
        "S16", "abort_behind_many", "Abort frees a read behind 30 collectives", ("within 2 s",)
    ),
]


def run_tests(folder, simulated, seconds):
    """Return each test's name, result and time, and whether all ran and passed."""
    report = folder / "tests.xml"
    argv = [sys.executable, "-m", "pytest", "-m", "gpu", "-q", "--tb=short"]
    argv += [f"--junitxml={report}", f"--basetemp={folder / 'tests'}", "-p", "no:cacheprovider"]
    tests = subprocess.Popen([*argv, *["--simulate-gpu"] * simulated], cwd=ROOT, stdout=sys.stderr)
    try:
        tests.wait(seconds)
    except subprocess.TimeoutExpired:
        tests.send_signal(signal.SIGINT)  # pytest ends the test's job, and still writes its report
        tests.wait()
    rows = []
    for case in ElementTree.parse(report).iter("testcase") if report.exists() else ():
        marks = {"failure": "**failed**", "error": "**failed**", "skipped": "skipped"}
        result = next((marks[each.tag] for each in case if each.tag in marks), "passed")
        if name := case.get("name"):
            rows.append((f"`{name}`", result, f"{float(case.get('time')):.0f}"))
    if tests.returncode not in (0, 1):
        rows.append(("the rest", NOT_RUN if tests.returncode == 2 else "pytest failed", ""))
    return rows, tests.returncode == 0 and all(row[1] == "passed" for row in rows)


def observe(assumption, folder, env, seconds):
    """Without that variable the launcher contains the ranks, but changes nothing in them."""
    unwatched = ["--no-python", "env", "-u", "NCCL_SPAWN_JOB", sys.executable]
    argv = [*CLI, f"--nproc-per-node={assumption.nprocs}", *unwatched]
    argv += [str(workload_file("assumptions")), assumption.experiment]
    job = Job(folder / assumption.row, argv, env=env)
    try:
        job.until(lambda: job.events("seen") or job.events("exiting"), "an outcome", seconds)
        return job.events("seen")[0]["outcome"] if job.events("seen") else how_it_exits(job)
    except (AssertionError, TimeoutError) as error:
        print(f"{assumption.row}: {error}", file=sys.stderr)
        return "no outcome; see the log above"
    finally:
        job.close()


def how_it_exits(job):
    try:
        with suppress(psutil.NoSuchProcess):
            rank = psutil.Process(job.rank_pid(0))
            until(lambda: not is_alive(rank), "its exit", EXIT_WAIT)
    except TimeoutError:
        return "hangs"
    with suppress(TimeoutError):  # a rank's death ends the job, and its success does not
        job.end(2)
    return "dies" if job.status else "exits"


def describe(env):
    code = (
        "import sys, torch; c = torch.cuda; print(f'{c.device_count()} x {c.get_device_name()},"
        " Python {sys.version.split()[0]}, torch {torch.__version__}, NCCL',"
        " '.'.join(map(str, c.nccl.version())))"
    )
    found = subprocess.run(
        [sys.executable, "-c", code], env={**os.environ, **env}, stdout=subprocess.PIPE, text=True
    )
    return found.stdout.strip() if found.returncode == 0 else None


def table(heading, rows):
    for cells in (heading, ["---"] * len(heading), *rows):
        print("|", " | ".join(cells), "|")
    print(flush=True)


def main():
    parser = argparse.ArgumentParser(
        "scripts/check-gpu", description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--sim", action="store_true", help="run on the simulation, with no limit")
    simulated, began = parser.parse_args().sim, time.monotonic()
    if missing := [package for module, package in NEEDED.items() if not find_spec(module)]:
        parser.error(f"install {', '.join(missing)}")
    if simulated and not simulation.is_available():
        parser.error("--sim needs a CUDA 13 build of torch, such as torch==2.14.1")
    if not simulated and (problem := hardware.problem()):
        print(f"Skipped: it {problem}. With --sim it runs on the simulation.")
        return SKIPPED
    with tempfile.TemporaryDirectory(prefix="check-gpu") as name:
        folder = Path(name)
        env = {**hardware.SIMULATED, **simulation.build(folder)} if simulated else hardware.REAL
        if not (machine := describe(env)):
            parser.error("this torch cannot use the GPU")
        deadline = float("inf") if simulated else began + LIMIT
        tests, passed = run_tests(folder, simulated, None if simulated else TESTS_LIMIT)
        seen = {}
        for each in ASSUMPTIONS:
            left = min(deadline - time.monotonic(), EXPERIMENT_LIMIT * (1 + 4 * simulated))
            seen[each] = observe(each, folder, env, left) if left > 10 else NOT_RUN
    print(f"{machine}; {time.monotonic() - began:.0f} s.\n")
    table(["Test", "Result", "Seconds"], tests)
    rows = [
        (each.row, each.situation, " or ".join(each.simulated), outcome, verdict(each, outcome))
        for each, outcome in seen.items()
    ]
    table(["#", "Situation", "Simulation", "This run" if simulated else "Hardware", "Agree"], rows)
    tolerated = {"yes"} if simulated else {"yes", "**no**"}
    return int(not passed or any(row[-1] not in tolerated for row in rows))


def verdict(assumption, outcome):
    if outcome.startswith(("not run", "no outcome")):
        return "unknown"
    return "yes" if outcome in assumption.simulated else "**no**"


if __name__ == "__main__":
    sys.exit(main())
