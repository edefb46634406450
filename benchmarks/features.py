"""Restarts, --tee, a stop on several nodes and indirect launches: small, and ten times larger."""

import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack
from functools import partial
from signal import SIGTERM

from common import ROOT, job, seconds_to_finish
from harness import CLI, MAIN, TORCHRUN, command, free_port, meeting

LAUNCHERS = {"cli": CLI, "torchrun": TORCHRUN}
FRESH_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # else half of torchrun's restarts hang


def restart(launcher, nprocs, how, *flags):
    """From the failure to the next attempt's first all_reduce."""
    flags = ["--standalone", f"--nproc-per-node={nprocs}", "--max-restarts=1", *flags]
    argv = [*LAUNCHERS[launcher], *flags, ROOT / "benchmarks/restarts.py", how]
    with job(argv, env=FRESH_STORE) as started:
        assert started.end(600) == 0, started
        return max(e["at"] for e in started.events("reduced")) - started.events("fails")[0]["at"]


def tee(launcher, lines):
    code = f"for step in range({lines}): print('step', step, 'loss', 0.5)"
    flags = ["--standalone", "--nproc-per-node=2", "--tee=3", "--log-dir=logs", "--no-python"]
    return seconds_to_finish([*LAUNCHERS[launcher], *flags, sys.executable, "-u", "-c", code])


def stop(launcher, nodes):
    """SIGTERM to every launcher, as a scheduler sends it, until the last process is gone."""
    port = free_port()
    with ExitStack() as stack:
        places = (meeting("static", node, "127.0.0.1", port, nodes) for node in range(nodes))
        argvs = ([*LAUNCHERS[launcher], *each, MAIN, "plain.waits"] for each in places)
        jobs = [stack.enter_context(job(argv)) for argv in argvs]
        for each in jobs:
            each.wait_for("ready", 1)
        began = time.monotonic()
        for each in jobs:
            each.signal(SIGTERM)
        for each in jobs:
            each.end()
        return max(each.emptied_at for each in jobs) - began


def below_a_shell(launcher, nprocs):
    shell = ["--no-python", "sh", "-c", '"$@"; exit $?', "sh", sys.executable, MAIN]
    flags = ["--standalone", f"--nproc-per-node={nprocs}", *shell, "ddp.reduces_once"]
    return seconds_to_finish([*LAUNCHERS[launcher], *flags])


def wrapped(launcher, nprocs):
    entry = "wrap" if launcher == "cli" else launcher
    return seconds_to_finish(command(entry, "ddp.reduces_once", nprocs))


def under_slurm(launcher, nprocs):
    """One step on two nodes, until srun returns. torchrun has to be told what we find out."""
    flags = [f"--nproc-per-node={nprocs // 2}"]
    flags += ["--nnodes=2", "--rdzv-backend=c10d", "--rdzv-endpoint=n1"] * (launcher == "torchrun")
    step = ["srun", "--nodes=2", "--nodelist=n1,n2", *LAUNCHERS[launcher], *flags]
    with tempfile.TemporaryDirectory() as folder:
        env = {**os.environ, "DIR": folder, "LIFE": "600", "GLOO_SOCKET_IFNAME": "lo"}
        env["RES_OPTIONS"] = "attempts:0"

        def cluster(*argv):
            script = ROOT / "tests/clusters/slurm.sh"
            subprocess.run([script, *argv], env=env, check=True, capture_output=True)

        try:
            cluster("up")
            began = time.monotonic()
            cluster("run", *step, ROOT / "benchmarks/reduces.py")
            return time.monotonic() - began
        finally:
            cluster("down")


def measure(name, function, *arguments, ours=(), goal=None):
    own, peer = (
        partial(function, "cli", *arguments, *ours),
        partial(function, "torchrun", *arguments),
    )
    return f"{name} (s)", own, "torchrun", peer, goal


PRELOAD = ["--preload=torch"]
MEASURES = [
    each
    for n in (2, 20)
    for each in (
        measure(f"Restart after a crash, {n} ranks", restart, n, "crash", goal=1),
        measure(f"Restart after SIGKILL, {n} ranks", restart, n, "SIGKILL", goal=1),
        measure(f"Preloaded, after a crash, {n} ranks", restart, n, "crash", ours=PRELOAD),
        measure(
            f"Preloaded, after SIGKILL, {n} ranks", restart, n, "SIGKILL", ours=PRELOAD, goal=0.1
        ),
        measure(f"--tee, {n * 50_000:,} lines in all", tee, n * 25_000),
        measure(f"SIGTERM to {n} nodes", stop, n),
        measure(f"Launch below a shell, {n} ranks", below_a_shell, n),
        measure(f"Launch under --wrap torchrun, {n} ranks", wrapped, n),
    )
]
if os.geteuid() == 0 and shutil.which("srun"):
    MEASURES += [measure(f"Launch under SLURM, {n} ranks", under_slurm, n) for n in (2, 20)]
