"""Ranks that we did not launch: what the watch costs, and how soon it helps."""

import re
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory

from common import ROOT, heading, job, row, seconds_to_finish, spread
from harness import CLI, MAIN, command, free_port
from harness.faults import ctrl_c

WRAP = [*CLI, "--wrap"]


def below(*wrapper):
    return lambda work: [*CLI, "--nproc-per-node=2", "--no-python", *wrapper, MAIN, work]


def accelerate(work):
    flags = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    return [sys.executable, "-m", "accelerate.commands.launch", *flags, MAIN, work]


def torchrun(work):
    return command("torchrun", work, flags=[f"--master-port={free_port()}"])


def lightning(work):
    return [sys.executable, MAIN.parents[2] / "wrappers/workloads/self_launching.py", work]


def wrapped(inner):
    return lambda work: [*WRAP, *inner(work)], inner


def beside_torchrun(ours):
    return ours, lambda work: [*torchrun(work)[:-2], *ours(work)[len(CLI) + 1 :]]


UV = [sys.executable, "-m", "uv", "run", "--no-project", "--offline", sys.executable]
# Each with what it needs, our command, and the same without us.
WAYS = {
    "Below a shell": (
        "torch",
        *beside_torchrun(below("sh", "-c", '"$@" | cat', "sh", sys.executable)),
    ),
    "Below `uv run`": ("uv", *beside_torchrun(below(*UV))),
    "`--wrap torchrun`": ("torch", *wrapped(torchrun)),
    "`--wrap accelerate launch`": ("accelerate", *wrapped(accelerate)),
    "`--wrap` of `mp.spawn`": ("torch", *wrapped(lambda work: command("mp", work))),
    "`--wrap` of Lightning": ("lightning", *wrapped(lightning)),
}


def in_a_deadlock(ours, waits):
    """To the verdict, or from a Ctrl-C at its start to the ranks' end; and to the job's end."""
    with job(ours("ddp.deadlocks")) as started:
        began = max(event["at"] for event in started.wait_for("ready").events("ready"))
        if waits:
            started.wait_for_output("deadlock: ")
            return time.monotonic() - began
        time.sleep(0.5)
        began = time.monotonic()
        ctrl_c(started)
        started.end()
        assert 0 in started.ranks("finally"), repr(started)
        return started.emptied_at - began


def python_start():
    """In ms: what the hook adds to a Python outside a job."""
    with ExitStack() as stack:
        folders = [stack.enter_context(TemporaryDirectory()) for _ in range(2)]
        Path(folders[0], "hook.pth").write_text((ROOT / "nccl_spawn.pth").read_text())
        code = "import site, sys, time; t = time.perf_counter(); site.addsitedir(sys.argv[1]); "
        argv = [sys.executable, "-S", "-c", code + "print(time.perf_counter() - t)"]
        times = [[float(subprocess.check_output([*argv, f])) for f in folders] for _ in range(20)]
    return 1000 * statistics.median(ours - plain for ours, plain in times)


def main(rounds, match=""):
    heading("Way", "Launch to exit (s)", "Without us", "Ratio", "Verdict (s)", "Ctrl-C (s)")
    for name, (module, ours, plain) in WAYS.items():
        if not (find_spec(module) and re.search(match, name)):
            continue
        turns = [
            [seconds_to_finish(each("ddp.reduces_once")) for each in (ours, plain)]
            for _ in range(rounds)
        ]
        own, peers = zip(*turns, strict=True)
        ratio = statistics.median(own) / statistics.median(peers)
        helped = ([in_a_deadlock(ours, waits) for _ in range(rounds)] for waits in (True, False))
        row(name, spread(own), spread(peers), f"{ratio:.2f}", *map(spread, helped))
    print(f"\nA Python outside a job starts {python_start():.2f} ms later.")
