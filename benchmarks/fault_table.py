"""The faults of harness/faults.py under each launcher: seconds until the last process is gone.

`*`: a `finally` or a save did not complete. `hangs`: the launcher was still there after 35 s.
`leaks`: it was gone, but other processes stayed. Each cell is one run.
"""

import re
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from importlib.util import find_spec

from common import heading, job, row
from harness import MAIN, ROOT, WRAPPED, command, free_port, simulation
from harness.faults import FAULTS, sighup, sigterm

OURS = ["cli", "start", *WRAPPED]
PEERS = {"mp": "torch", "torchrun": "torch", "accelerate": "accelerate", "torchrunx": "torchrunx"}
PATIENCE = 35  # past torchrun's own 30 s


def argv(launcher, workload):
    if launcher == "accelerate":
        flags = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
        return [
            sys.executable,
            "-m",
            "accelerate.commands.launch",
            *flags,
            MAIN,
            workload,
        ]
    if launcher == "torchrunx":
        return [sys.executable, ROOT / "benchmarks/under_torchrunx.py", workload]
    return command(launcher, workload)


class Trial:
    def __init__(self, launcher, fault, env):
        self._stack, self._fault = ExitStack(), fault
        env = {**env, "JOB_IN_A_GROUP": "1"} if launcher in WRAPPED else env
        self._job = self._stack.enter_context(job(argv(launcher, fault.workload), env=env))
        self._began = fault.apply(self._job)
        # One that takes longer is mostly waiting, so the next trial can start meanwhile.
        with suppress(TimeoutError):
            self._job.end(3)

    def is_due(self):
        return time.monotonic() > self._began + PATIENCE

    def result(self):
        with self._stack:
            try:
                self._job.end(max(0.01, self._began + PATIENCE - time.monotonic()))
            except TimeoutError:
                return "hangs" if self._job.status is None else "leaks"
            seconds = self._job.emptied_at - self._began
            cut = set(self._fault.cleaned or ()) - set(self._job.ranks("finally"))
            if seconds > PATIENCE:
                return "hangs"
            unsaved = "saves_on" in self._fault.workload and len(self._job.events("saved")) < 2
            return f"{seconds:.1f}" + "*" * bool(cut or unsaved)


def main(match="", peers=True, ours=OURS):
    launchers = ours + [name for name, module in PEERS.items() if peers and find_spec(module)]
    heading("Fault", "Goal", *launchers)
    with tempfile.TemporaryDirectory() as folder:
        nccl = simulation.is_available() and {"JOB_BACKEND": "nccl", **simulation.build(folder)}
        faults = [f for f in FAULTS if re.search(match, f.name) and (nccl or not f.nccl)]
        cells = {fault: [] for fault in faults}
        for fault in faults:
            env = nccl if fault.nccl else {}
            cells[fault] += [Trial(launcher, fault, env).result() for launcher in ours]
        # The peers come after, so that what they leave running cannot slow our trials.
        pending = []
        for fault in faults:
            repeats = fault.inject in (sigterm, sighup) and "saves_on" not in fault.workload
            for launcher in launchers[len(ours) :] if not repeats else ():
                pending.append((fault, Trial(launcher, fault, nccl if fault.nccl else {})))
                while pending and pending[0][1].is_due():
                    cells[pending[0][0]].append(pending.pop(0)[1].result())
        for fault, trial in pending:
            cells[fault].append(trial.result())
    for fault, results in cells.items():
        row(fault.name, fault.goal, *results, *[""] * (len(launchers) - len(results)))
