"""How long `nccl-jobs` takes, from its launch until it has exited."""

import subprocess
import time
from contextlib import ExitStack

from common import heading, job, row, spread
from harness import JOBS, command


def seconds(words, expected, count):
    began = time.monotonic()
    text = subprocess.run([*JOBS, *words], capture_output=True, text=True, check=True).stdout
    passed = time.monotonic() - began
    assert text.count(expected) >= count, text
    return passed


def main(rounds):
    def measure(name, goal, *arguments):
        row(name, spread([seconds(*arguments) for _ in range(rounds)]), goal)

    heading("Measure", "Seconds", "Goal")
    with ExitStack() as stack:
        for number in range(1, 51):
            stack.enter_context(job(command("cli", "plain.sleeps"))).wait_for("ready")
            if number in (1, 50):
                goal = 0.3 if number == 1 else 1
                measure(f"The list, {number} running", goal, [], "plain.sleeps", number)
    with job(command("cli", "hangs.long_steps", 64, ["--preload=torch"])) as started:
        started.wait_for("ready", 64)
        measure("show, 64 ranks on Gloo", 1, ["show", str(started.pid)], "MiB", 64)
