"""What the launcher costs: at rest, per should_stop() call, and as jobs and machines grow."""

import os
import pty
import statistics
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path
from signal import SIGINT

from common import ROOT, heading, job, row, spread
from harness import CLI, command

CALLS = """
import nccl_spawn, statistics, timeit
print(statistics.median(timeit.repeat(nccl_spawn.should_stop, number=10**5)) * 10)
"""
LIGHT = "import events, time; events.emit('ready'); time.sleep(240)"


def cpu_seconds(processes):
    tasks = (task for each in processes for task in Path(f"/proc/{each.pid}/task").iterdir())
    return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9


def at_rest(seconds=10):
    outside, inside = pty.openpty()  # on a terminal there is one more process, the relay
    with job(command("cli", "plain.waits"), terminal=inside) as started:
        started.wait_for("ready")
        time.sleep(1)
        own = set(started.processes()) - set(started.matching("nccl_spawn rank"))
        before = cpu_seconds(own)
        time.sleep(seconds)
        share = 100 * (cpu_seconds(own) - before) / seconds
        memory = sum(each.memory_full_info().pss for each in own) / 1e6
    os.close(outside)
    os.close(inside)
    return share, memory


def start_and_stop(script, nprocs):
    with job([*CLI, f"--nproc-per-node={nprocs}", script]) as started:
        started.until(
            lambda: time.sleep(0.05) or len(started.events("ready")) == nprocs, "the ranks"
        )
        ready = max(event["at"] for event in started.events("ready"))
        began = time.monotonic()
        started.signal_group(SIGINT)
        assert started.end() == 130, started
        return ready - started.began, started.emptied_at - began


def main(rounds):
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        (calls := folder / "calls.py").write_text(CALLS)
        (light := folder / "light.py").write_text(LIGHT)
        with job([*CLI, calls]) as started:
            started.end()
            call = float(started.out)
        share, memory = at_rest()
        heading("Measure", "Ours", "Goal")
        row("The command line's own processes at rest (% of a core)", f"{share:.3f}", 0.1)
        row("The same (MB, PSS)", f"{memory:.1f}", 30)
        row("One call of should_stop() (µs)", f"{call:.2f}", 10)

        heading(
            "Ranks", "Other processes", "Start (s)", "Stop (s)", "Start and stop, per rank (ms)"
        )
        for others in (0, 5000):
            if others:
                crowd = f"for i in $(seq {others}); do sleep 600 & done; echo crowded; wait"
                stack.enter_context(job(["sh", "-c", crowd])).wait_for_output("crowded")
            for nprocs in (8, 64, 256):
                starts, stops = zip(
                    *(start_and_stop(light, nprocs) for _ in range(rounds)), strict=True
                )
                each = 1000 * (statistics.median(starts) + statistics.median(stops)) / nprocs
                row(nprocs, others, spread(starts), spread(stops), f"{each:.0f}")


def of_saves():
    heading("Save", "With no stop", "In a stop")
    with job([*CLI, ROOT / "benchmarks/save_cost.py"]) as started:
        assert started.end(600) == 0, started
        print(started.out, end="")
