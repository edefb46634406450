"""How long news takes to reach another node, and how long an untidy script takes to end."""

import tempfile
import time
from signal import SIGINT, SIGKILL, SIGSTOP

from common import heading, job, row, spread
from harness import command, free_port, simulation
from harness.faults import Fault, release


def reaches_other_node(signum, rank=None):
    """Signal node 0, which hosts the store, or its rank. Time until all of node 1 is gone."""
    flags = ["--nnodes=2", f"--master-port={free_port()}"]
    host, other = (command("cli", "plain.waits", 1, [*flags, f"--node-rank={n}"]) for n in (0, 1))
    with job(host) as first, job(other) as second:
        first.wait_for("ready", 1)
        second.wait_for("ready", 1)
        began = time.monotonic()
        first.signal(signum, None if rank is None else first.rank_pid(rank))
        second.end()
        return second.emptied_at - began


def ends(workload, env, status=0, last="ready"):
    with job(command("cli", workload), env=env) as started:
        assert started.end() == status, started
        return started.emptied_at - max(event["at"] for event in started.events(last))


def after_a_network_error(how, env):
    env = {**env, "JOB_HOW": how, "NCCL_SIM_REMOTE_ERROR": "1"}
    with job(command("cli", "nccl.stuck_after_a_network_error"), env=env) as started:
        began = Fault("", release, 0, 0).apply(started)
        assert (started.end(), started.ranks("finally")) == (3, [1]), started
        return started.emptied_at - began


def main(rounds):
    def measure(name, goal, function, *arguments):
        row(name, spread([function(*arguments) for _ in range(rounds)]), goal)

    heading("Until the last process is gone", "Seconds", "Goal")
    measure("Another node, after Ctrl-C", 5, reaches_other_node, SIGINT)
    measure("Another node, after a rank is killed", 5, reaches_other_node, SIGKILL, 0)
    measure("Another node, after a launcher is killed", 5, reaches_other_node, SIGKILL)
    measure("Another node, after a launcher goes silent", 30, reaches_other_node, SIGSTOP)
    if simulation.is_available():
        with tempfile.TemporaryDirectory() as folder:
            env = {
                "JOB_BACKEND": "nccl",
                "NCCL_SIM_WAIT_FOR_DESTROY": "1",
                **simulation.build(folder),
            }
            measure("Destroy on rank 0 only", 5, ends, "ddp.destroys_on_rank_zero", env)
            measure("No destroy", 5, ends, "ddp.never_destroys", env)
            measure("Exit with an unmatched collective", 30, ends, "ddp.unmatched_at_exit", env, 1)
            measure(
                "Exit with a live CUDA graph", 5, ends, "nccl.ends_with_a_graph", env, 0, "read"
            )
            measure("A network error", 6, after_a_network_error, "plain", env)
            measure("The same, with Inductor imported", 6, after_a_network_error, "compiled", env)
