"""The watch for hangs: how soon it has a verdict, and what it costs a healthy job."""

import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from nccl_spawn._policy.waits import verdicts
from nccl_spawn._protocol.groups import GroupKey
from nccl_spawn._protocol.messages import Seen
from nccl_spawn._protocol.sightings import Operation, Sighting

from common import ROOT, heading, job, row, spread
from harness import CLI, command, free_port, meeting, simulation

WATCHED = 30  # seconds


def to_verdict(nodes, env):
    """Three ranks in a cycle of groups. Until every launcher has said so."""
    port = free_port()
    with ExitStack() as stack:
        jobs = []
        env = {**env, "NCCL_SIM_DIR": stack.enter_context(tempfile.TemporaryDirectory())}
        for node in range(nodes):
            flags = meeting("static", node, "127.0.0.1", port, nodes) * (nodes > 1)
            argv = command("cli", "hangs.cycle_of_groups", 3 // nodes, flags)
            jobs.append(stack.enter_context(job(argv, env=env)))
        for each in jobs:
            each.wait_for_output("deadlock: ")
        told = time.monotonic()
        return told - max(event["at"] for each in jobs for event in each.events("ready"))


def cpu_shares(workload, env):
    """In % of a core: the busiest watchdog of 8, and their supervisor."""

    def threads(pid):
        return sorted(Path(f"/proc/{pid}/task").iterdir(), key=lambda task: int(task.name))

    def seconds(tasks):
        return sum(int((task / "schedstat").read_text().split()[0]) for task in tasks) / 1e9

    with job(command("cli", workload, 8, ["--preload=torch"]), env=env) as started:
        started.wait_for("ready", 8)
        time.sleep(3)
        # A rank starts its watchdog before any other thread.
        parts = [threads(started.rank_pid(rank))[1:2] for rank in range(8)] + [threads(started.pid)]
        before = list(map(seconds, parts))
        time.sleep(WATCHED)
        shares = [100 * (seconds(p) - b) / WATCHED for p, b in zip(parts, before, strict=True)]
        assert started.status is None and not started.err, started
    return max(shares[:-1]), shares[-1]


def bare_wakes():
    """The floor of a watchdog's cost: five samples and one beat a second."""
    began = time.thread_time()
    for _ in range(60):
        time.sleep(1 / 6)
    return 100 * (time.thread_time() - began) / 10


def to_straggler(how):
    """From the first step until the slow rank is named."""
    with job(command("cli", "slow_ranks.trains"), env={"JOB_HOW": how}) as started:
        began = started.wait_for("ready").events("ready")[-1]["at"]
        started.until(lambda: started.stragglers, "the slow rank")
        return time.monotonic() - began


def operation_cost(env):
    script = ROOT / "benchmarks/operation_cost.py"
    with job([*CLI, "--nproc-per-node=2", script], env=env) as started:
        started.end()
        return list(map(float, started.out.split()))


def analysis(ranks, queued):
    """Each rank is in the default group and two of the others, which cross in one long cycle."""
    groups, standings = ranks * 1000 // 4096, []
    members = [(rank % groups, (rank + 1) % groups) for rank in range(ranks)]
    sizes = [sum(group in own for own in members) for group in range(groups)]
    world = GroupKey("nccl", "0", 0, ranks)
    for rank, own in enumerate(members):
        keys = [GroupKey("nccl", str(1 + group), group, sizes[group]) for group in own]
        operations = [Operation(key, "all_reduce", 1) for key in keys]
        operations += [Operation(world, "all_reduce", n + 1) for n in range(queued - 2)]
        stream = tuple(step for index in range(queued) for step in (index, ~index))
        counts = {world: queued - 2, **dict.fromkeys(keys, 1)}
        behind = tuple(range(queued))
        sighting = Sighting(rank, counts, {}, (), tuple(operations), (stream,), behind, True)
        standings.append(verdicts.Standing(rank, Seen(sighting)))
    began = time.perf_counter()
    assert verdicts.deadlock(standings)
    return time.perf_counter() - began


def main(rounds):
    def measure(names, goal, function, *arguments):
        results = [function(*arguments) for _ in range(rounds)]
        columns = zip(*results, strict=True) if len(names) > 1 else [results]
        for name, values in zip(names, columns, strict=True):
            row(name, spread(values), goal)

    heading("Measure", "Ours", "Goal")
    with tempfile.TemporaryDirectory() as folder:
        backends = {"Gloo": {}}
        if simulation.is_available():
            backends["NCCL"] = {"JOB_BACKEND": "nccl", **simulation.build(folder)}
        for name, env in backends.items():
            measure([f"Deadlock to verdict, one node, {name} (s)"], 5, to_verdict, 1, env)
            measure([f"The same on three nodes, {name} (s)"], 5, to_verdict, 3, env)
            kinds = [f"Added to {kind}, {name} (µs)" for kind in ("an all_reduce", "a send")]
            measure(kinds, 3, operation_cost, env)
        row("A thread that only wakes as often (% of a core)", f"{bare_wakes():.3f}", "")
        for name, workload in {"short": "hangs.short_steps", "3 s": "hangs.long_steps"}.items():
            shares = cpu_shares(workload, {})
            goals = {"A watchdog": 0.1, "The supervisor of 8": 0.1}
            for (who, goal), share in zip(goals.items(), shares, strict=True):
                row(f"{who}, {name} steps (% of a core)", f"{share:.3f}", goal)
    measure(["Until a rank with slow input is named (s)"], 30, to_straggler, "input")
    for ranks, queued in [(1024, 4), (4096, 4), (4096, 32)]:
        name = f"The analysis: {ranks:,} ranks with {queued} open operations each (s)"
        measure([name], 1, analysis, ranks, queued)
