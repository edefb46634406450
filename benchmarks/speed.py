"""Whole-job figures, as ratios to a peer. Each round runs ours and the peer's, in turns."""

import re
import statistics
import sys
from contextlib import ExitStack
from functools import partial

from common import ROOT, heading, job, row, seconds_to_finish, spread
from harness import CLI, TORCHRUN, command, free_port
from harness.faults import Fault, ctrl_c

HERE = ROOT / "benchmarks"


def reduces(entry, nprocs, *flags):
    return seconds_to_finish(command(entry, "ddp.reduces_once", nprocs, flags))


def spawns(launcher, nprocs, size=0):
    return seconds_to_finish(
        [sys.executable, HERE / "spawner.py", launcher, nprocs, size, free_port()]
    )


def to_first_line(launcher):
    """From the call until both ranks have begun to import the script."""
    with job([sys.executable, HERE / "first_line.py", launcher]) as started:
        assert started.end() == 0, started
        called, *begun = map(float, started.out.split())
        return max(begun) - called


def empty(launcher):
    return seconds_to_finish([*launcher, "--nproc-per-node=2", HERE / "empty.py"])


def memory(entry, *flags):
    with job(command(entry, "ddp.waits", 8, flags)) as started:
        started.wait_for("ready", 8)
        return sum(each.memory_full_info().pss for each in started.processes()) / 1e6


def stops(entry, workload, after=""):
    with job(command(entry, workload)) as started:
        started.wait_for_output(after)
        began = Fault(workload, ctrl_c, 0, 0).apply(started)
        started.end()
        return started.emptied_at - began


def step_time(supervised):
    example = [ROOT / "examples/train_ddp.py", "--steps=1000"]
    with ExitStack() as stack:
        if supervised:
            jobs = [stack.enter_context(job([*CLI, "--nproc-per-node=2", *example]))]
        else:
            env = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            env["OMP_NUM_THREADS"] = "1"
            jobs = [
                stack.enter_context(job([sys.executable, *example], env={**env, "RANK": rank}))
                for rank in "01"
            ]
        assert not any(each.end() for each in jobs), jobs
        return float(re.search(r"([\d.]+) ms a step", jobs[0].out)[1])


P = partial
# The measure with its unit, ours, the peer's name, the peer, and the goal for the ratio.
MEASURES = [
    (
        "Command line, 2 ranks, one all_reduce (s)",
        P(reduces, "cli", 2),
        "torchrun",
        P(reduces, "torchrun", 2),
        0.55,
    ),
    (
        "--preload torch, 8 ranks (s)",
        P(reduces, "cli", 8, "--preload=torch"),
        "torchrun",
        P(reduces, "torchrun", 8),
        0.3,
    ),
    (
        "--preload torch, 8 ranks (MB, PSS)",
        P(memory, "cli", "--preload=torch"),
        "torchrun",
        P(memory, "torchrun"),
        0.3,
    ),
    ("start, 2 ranks (s)", P(spawns, "ours", 2), "start_processes", P(spawns, "torch", 2), 1.05),
    ("start, 8 ranks (s)", P(spawns, "ours", 8), "start_processes", P(spawns, "torch", 8), 1.05),
    (
        "start, 8 ranks, 1 MB of arguments (s)",
        P(spawns, "ours", 8, 2**20),
        "start_processes",
        P(spawns, "torch", 8, 2**20),
        0.7,
    ),
    (
        "start, until the script's first line (s)",
        P(to_first_line, "ours"),
        "start_processes",
        P(to_first_line, "torch"),
        1.33,
    ),
    ("Command line, no imports (s)", P(empty, CLI), "torchrun", P(empty, TORCHRUN), 0.1),
    (
        "Ctrl-C in a deadlock (s)",
        P(stops, "cli", "ddp.deadlocks"),
        "torchrun",
        P(stops, "torchrun", "ddp.deadlocks"),
        0.04,
    ),
    (
        "Ctrl-C in a proven deadlock (s)",
        P(stops, "cli", "ddp.deadlocks", "deadlock: "),
        "torchrun",
        P(stops, "torchrun", "ddp.deadlocks"),
        0.035,
    ),
    (
        "Ctrl-C while training, command line (s)",
        P(stops, "cli", "ddp.trains"),
        "torchrun",
        P(stops, "torchrun", "ddp.trains"),
        1,
    ),
    (
        "Ctrl-C while training, start (s)",
        P(stops, "start", "ddp.trains"),
        "start_processes",
        P(stops, "mp", "ddp.trains"),
        1,
    ),
    ("Step of the example (ms)", P(step_time, True), "unsupervised", P(step_time, False), 1.01),
]


def main(rounds, match="", measures=MEASURES):
    heading("Measure", "Ours", "Peer", "Peer's", "Ratio", "Goal")
    for name, ours, peer_name, peer, goal in measures:
        if not re.search(match, name):
            continue
        values = {ours: [], peer: []}
        for turn in range(rounds):
            for measure in (ours, peer)[:: -1 if turn % 2 else 1]:
                values[measure].append(measure())
        ratio = statistics.median(values[ours]) / statistics.median(values[peer])
        verdict = f"{goal}" + ", missed" * (ratio > goal) if goal else ""
        row(name, spread(values[ours]), peer_name, spread(values[peer]), f"{ratio:.3f}", verdict)
