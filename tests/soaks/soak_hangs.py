"""Runs seeded jobs that have a planted deadlock, and honest ones with long waits.

Even seeds are planted: the verdict must name the ranks and lines that policy/programs.py predicts.
On NCCL, which may buffer a send, a standstill that names them will do.
Odd seeds are honest: they must end by themselves. Every third pair runs on simulated NCCL.
"""

import argparse
import json
import sys
import tempfile
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from random import Random
from typing import NamedTuple

import psutil

from harness import Job, simulation, workload_file
from policy import programs

BATCH = 8  # jobs that one caller starts in turn, to spare the imports of torch
PAUSES = ["sleeps", "computes", "holds_the_gil", "is_paused", "is_at_a_prompt"]
TOGETHER = ["thread_rescues", "crosses_asynchronously", "reduces_slowly"]
ON_NCCL = ["side_stream", "side_stream_and_cpu", "read_on_a_side_stream", "coalesced"]
ON_NCCL += ["functional_send", "functional_crosswise"]


class Plan(NamedTuple):
    seed: int
    backend: str
    groups: list
    model: programs.Model  # as it ends

    @property
    def is_planted(self):
        return self.seed % 2 == 0


def draw(seed):
    random, backend = Random(seed), "nccl" if seed // 2 % 3 == 2 else "gloo"
    for _ in range(1000):
        groups, program = programs.honest(random, random.randint(2, 4), random.randint(4, 14))
        model = programs.Model(program if seed % 2 else programs.damaged(random, program), backend)
        if all(map(model.run().is_done, range(len(program)))) == bool(seed % 2):
            return Plan(seed, backend, groups, model)
    raise AssertionError(f"seed {seed} gave no program")


def script(plan):
    """Return its text, and the line of each rank's first step. Each step has one line."""
    random, first_lines = Random(-plan.seed), []
    lines = ["from planted import *", f"groups = prepare({plan.groups})"]
    lines += ["idle_threads()"] * (random.random() < 0.3)
    ways = [f"{each}()" for each in TOGETHER]
    ways += [f"slow_kernels.run({each!r})" for each in ON_NCCL if plan.backend == "nccl"]
    is_together = not plan.is_planted and random.random() < 1 - 1.8 / len(ways)
    lines += [random.choice(ways)] * is_together
    slow = None if plan.is_planted or is_together else random.randrange(len(plan.model.program))
    for rank, steps in enumerate(plan.model.program):
        lines.append(f"if rank() == {rank}:")
        first_lines.append(len(lines) + 1)
        lines += (f"    {_line(plan, step)}" for step in steps)
        if rank == slow:
            at = len(lines) - random.randint(1, len(steps))
            lines[at] = f"    {random.choice(PAUSES)}(); {lines[at].strip()}"
    return "\n".join(lines) + "\n", first_lines


def _line(plan, step):
    if not step.group:
        return {"wait": "works.pop().wait()", "read": "read()"}[step.kind]
    if step.peer is not None:
        call = f"dist.{'i' * step.is_async}{step.kind}(fresh(3), {step.peer})"
    else:
        tensors = (
            "fresh(5)" if step.kind == "all_reduce" else f"each_of({len(step.group)}), fresh(1)"
        )
        group = f"groups[{plan.groups.index(step.group)}]"
        call = f"dist.{step.kind}({tensors}, group={group}, async_op={step.is_async})"
    return f"works.append({call})" if step.is_async else call


def check(plan, first_lines, cause, is_explained):
    """Return what is wrong, or None."""
    model, ranks = plan.model, range(len(first_lines))
    if not plan.is_planted:
        kinds = {"success": None, "hang": "false verdict"}
        return kinds.get(cause["kind"], "failed")
    done = set(filter(model.is_done, ranks))
    if cause["kind"] == "failure" and plan.backend == "gloo":  # a rank's end closes its connections
        return None if cause["rank"] in done else "wrong rank"
    if not cause.get("deadlock") and not (is_explained and plan.backend == "nccl"):
        return "missed"
    waits = {rank: wait for wait in cause["waits"] for rank in wait["ranks"]}
    if set(waits) != set(ranks) - done:
        return "wrong ranks"
    for rank, wait in waits.items():
        position = int(wait["called_at"].partition(":")[2]) - first_lines[rank]
        if plan.backend == "gloo":  # its line is the wait's
            found = model.blockers(rank) * (position == model.position[rank] - 1)
        else:
            found = [i for i, each in enumerate(model.posted[rank]) if each.position == position]
        if not found or (rank, found[0]) in model.ended or not model.has_started(rank, found[0]):
            return "wrong line"
        if wait["operation"] != model.posted[rank][found[0]].step.kind:
            return "wrong operation"
        is_right = wait["differs"] or set(wait["awaited"]) <= model.obstacles(rank, found[0])
        if not wait["awaited"] or not is_right:
            return "wrong peer"
    return None


def run(plans, sim=None):
    """One batch, on one backend. Return each plan's problem, or None."""
    with tempfile.TemporaryDirectory(prefix="soak") as folder:
        written = [(Path(folder, f"s{plan.seed}.py"), *script(plan)) for plan in plans]
        for path, text, _ in written:
            path.write_text(text)
        listed = [[str(path), len(first_lines)] for path, _, first_lines in written]
        env = {"JOB_BACKEND": plans[0].backend, **(sim if plans[0].backend == "nccl" else {})}
        argv = [sys.executable, str(workload_file("planted")), json.dumps(listed)]
        job = Job(Path(folder, "job"), argv, env)
        try:
            assert job.end(100 * len(plans)) == 0, job
        finally:
            job.close()
        problems = []
        for plan, (path, text, first_lines) in zip(plans, written, strict=True):
            cause = json.loads(path.with_suffix(".json").read_text())["cause"]
            is_explained = any(f"{path.name}:" in each for each in job.standstills)
            problem = check(plan, first_lines, cause, is_explained)
            problems.append(problem and f"{problem}: seed {plan.seed}\n{text}{cause}")
        return problems


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=600)
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--only", choices=["gloo", "nccl"])
    parser.add_argument(
        "--parallel", type=int, default=8 * psutil.cpu_count(), help="keeps the cores busy"
    )
    options = parser.parse_args()
    plans = list(map(draw, options.seeds or range(options.jobs)))
    batches = []
    for backend in [options.only] if options.only else ["nccl", "gloo"]:
        own = [plan for plan in plans if plan.backend == backend]
        batches += (own[start : start + BATCH] for start in range(0, len(own), BATCH))
    needs_sim = any(batch[0].backend == "nccl" for batch in batches)
    if needs_sim and not simulation.is_available():
        parser.error("simulated NCCL needs a CUDA 13 build of torch; or use --only gloo")
    tally = Counter()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.parallel) as pool:
        sim = simulation.build(folder) if needs_sim else None
        for batch, problems in zip(batches, pool.map(lambda b: run(b, sim), batches), strict=True):
            for plan, problem in zip(batch, problems, strict=True):
                if problem:
                    print(problem, flush=True)
                kind = f"{plan.backend} {'planted' if plan.is_planted else 'honest'}"
                tally[f"{kind} {(problem or 'passed').partition(':')[0]}"] += 1
    print(", ".join(f"{name} {count}" for name, count in sorted(tally.items())))
    sys.exit(any(not name.endswith("passed") for name in tally))


if __name__ == "__main__":
    main()
