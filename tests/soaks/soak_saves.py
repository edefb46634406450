"""Stops jobs at random moments around their saves, and reads what they have written.

    scripts/soak saves --jobs 300      # seeds 0 to 299
    scripts/soak saves --seeds 17 42   # replay

Every sixth seed runs on simulated NCCL, which needs a CUDA build of torch. In every fourth,
processes are paused at random during the stop. A job fails if a checkpoint that is marked complete
does not hold the right values, or if a save is not complete although every rank had handed over its
data and no rank died. It also fails if a file of torch.save, safetensors or NumPy does not load, or
is not of one step with the right values.
"""

import argparse
import json
import random
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP, SIGTERM
from typing import NamedTuple

import psutil

from harness import Job, checkpoints, command, faults, simulation

HANG = 120
FAULTS = {
    "ctrl_c": lambda job, rank: faults.ctrl_c(job),
    "sigterm": lambda job, rank: faults.sigterm(job),
    "sighup": lambda job, rank: faults.sighup(job),
    "sigterm_all": lambda job, rank: faults.sigterm_all(job),
    "sigterm_rank": lambda job, rank: job.signal(SIGTERM, job.rank_pid(rank)),
    "raises": lambda job, rank: job.release(),
    "exits": lambda job, rank: job.release(),
    "killed": lambda job, rank: job.signal(SIGKILL, job.rank_pid(rank)),
}
DEADLY = {"exits", "killed"}
ENTRIES = {  # most skip the import of torch in each rank, which would be most of the soak's time
    "preload": ("cli", ["--preload=saving_loop"], None),
    "fork": ("start", [], {"start_method": "fork"}),
    "cli": ("cli", [], None),
    "spawn": ("start", [], None),
    "shell": ("shell", [], None),
    "wrap": ("wrap", [], None),
}
_loading = threading.Lock()


class Plan(NamedTuple):
    seed: int
    backend: str
    entry: str
    nprocs: int
    kind: str
    every: int
    write: float  # seconds at most
    habit: str
    ending: str
    fault: str
    victim: int
    delay: float
    network: bool
    writer: str = ""  # of a model's file, every few steps and in `finally`
    optimizer: str = ""
    by_rename: bool = False


def draw(seed):
    chance = random.Random(seed)
    backend = "nccl" if seed % 6 == 5 else "gloo"
    nprocs = 3 if backend == "nccl" else chance.choice([2, 2, 3])
    habit = chance.choice(["none", "none", "handler", "should_stop"])
    # A signal to one rank that handles it is the script's own affair, and no stop.
    kinds = [each for each in FAULTS if (each, habit) != ("sigterm_rank", "handler")]
    plan = Plan(
        seed,
        backend,
        chance.choices(list(ENTRIES), [10, 10, 1, 1, 1.5, 1.5])[0],
        nprocs,
        chance.choice(["sync", "async", "async"]),
        chance.choice([1, 3, 8]),
        chance.choice([0.05, 1, 4]),
        habit,
        chance.choice(["awaits", "destroys", "leaves"]),
        chance.choice([*kinds, "ctrl_c", "raises"]),
        chance.randrange(nprocs),
        chance.uniform(0, 4),
        chance.random() < 0.5,
    )
    if chance.random() < 0.3:
        return plan
    plan = plan._replace(
        writer=chance.choice(["torch", "torch", "safetensors", "savez", "np.save"]),
        optimizer=chance.choice(["Adam", "SGD"]),
        by_rename=chance.random() < 0.5,
    )
    if chance.random() < 0.3:
        return plan
    saves_at_once = habit == "handler" and chance.random() < 0.5
    return plan._replace(kind="none", habit="handler saves" if saves_at_once else habit)


def starve(job, plan):
    """As a full machine does, give the launcher or a rank no turn for a while, a few times."""
    chance = random.Random(f"pauses {plan.seed}")
    for _ in range(3):
        time.sleep(chance.uniform(0, 0.5))
        pid = chance.choice([job.pid, *map(job.rank_pid, range(plan.nprocs))])
        job.signal(SIGSTOP, pid)
        time.sleep(chance.uniform(0.1, 1.5))
        job.signal(SIGCONT, pid)


def check_model_files(job, plan, right, counts):
    from soaks.workloads import model_files  # which imports torch

    if litter := [each.name for each in job.folder.glob(".*")]:
        return f"litter: {litter}"
    for rank in range(plan.nprocs):
        paths = list(job.folder.glob(f"*model-{rank}.*"))
        if plan.fault == "killed" and rank == plan.victim:  # no stop came before that kill
            paths = [each for each in paths if plan.by_rename and "new" not in each.name]
        elif not any(each.name.startswith("model") for each in paths):
            return f"lost: rank {rank}'s model"
        for path in paths:
            try:
                with _loading:
                    step, total, *rows = model_files.read(plan.writer, path)
                    right_rows = model_files.right_rows(plan.optimizer, right(0)[0])
            except Exception as error:
                return f"does not load: {path.name}, {error!r}"
            if total != right(step[0]):
                return f"wrong value: {path.name} holds {total} for step {step[0]}"
            if rows not in right_rows:
                return f"torn: {path.name} holds {[row[0] for row in rows]}"
            counts["models"] += 1
            counts["models written in the stop"] += path.stat().st_mtime > job.stopped_at
    counts["saves refused"] += len(job.events("refused"))
    return None


def check(job, plan):
    """Return what went wrong, if anything, and counts of what was checked."""

    def right(step):
        return [(step + 1) * plan.nprocs * (plan.nprocs + 1) / 2] * 4

    counts = Counter()
    for path in job.folder.glob("alone-*"):
        counts["files"] += 1
        if json.loads(path.read_text()) != right(int(path.name.split("-")[1])):
            return f"wrong value: {path.name} holds {path.read_text()}", counts
    if plan.writer and (problem := check_model_files(job, plan, right, counts)):
        return problem, counts
    complete = set()
    for path in job.folder.glob("step-*/.metadata"):
        step = int(path.parent.name.split("-")[1])
        try:
            with _loading:
                state = checkpoints.load(path.parent)
        except BaseException as error:  # torch's CheckpointException is no Exception
            return f"does not load: step {step}, {error!r}", counts
        if state != {f"w{rank}": right(step) for rank in range(plan.nprocs)}:
            return f"wrong value: step {step} holds {state}", counts
        complete.add(step)
        counts["checkpoints"] += 1
        counts["completed in the stop"] += path.stat().st_mtime > job.stopped_at
    handed = {(each["step"], each["rank"]) for each in job.events("staged") + job.events("writing")}
    due = {
        step for step, ranks in Counter(step for step, _ in handed).items() if ranks == plan.nprocs
    }
    if plan.fault not in DEADLY and due - complete:
        return f"lost: step {min(due - complete)}", counts
    return "false success" if job.status == 0 else None, counts


def run(seed, sim=None):
    plan = draw(seed)
    env = {"JOB_BACKEND": plan.backend, "JOB_PLAN": json.dumps(plan._asdict())}
    if plan.backend == "nccl":
        env |= {**sim, "NCCL_SIM_ABORT_FEEDS_NEXT": "1"}
        env["NCCL_SIM_REMOTE_ERROR"] = str(int(plan.network))
    entry, flags, options = ENTRIES[plan.entry]
    with tempfile.TemporaryDirectory(prefix="soak") as folder:
        argv = command(entry, "saving_loop.trains", plan.nprocs, flags, options)
        job = Job(Path(folder, "job"), argv, env)
        try:
            job.wait_for("ready", plan.nprocs)
            time.sleep(plan.delay)
            job.stopped_at = time.time()
            FAULTS[plan.fault](job, plan.victim)
            if seed % 4 == 1:
                starve(job, plan)
            job.end(HANG)
            problem, counts = check(job, plan)
            return problem and f"{problem}: {plan}\n{job}", counts
        except (AssertionError, TimeoutError) as error:
            return f"did not start or end: {plan}\n{error}", Counter()
        finally:
            job.close()


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=300)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--only", choices=["gloo", "nccl"])
    parser.add_argument(
        "--parallel", type=int, default=5 * psutil.cpu_count(), help="keeps the cores busy"
    )
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + options.jobs)
    seeds = [seed for seed in seeds if options.only in (None, draw(seed).backend)]
    needs_sim = any(draw(seed).backend == "nccl" for seed in seeds)
    if needs_sim and not simulation.is_available():
        parser.error("simulated NCCL needs a CUDA 13 build of torch; or use --only gloo")
    tally, checked = Counter(), Counter()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.parallel) as pool:
        sim = simulation.build(folder) if needs_sim else None
        results = pool.map(lambda seed: run(seed, sim), seeds)
        for seed, (problem, counts) in zip(seeds, results, strict=True):
            if problem:
                print(problem, flush=True)
            tally[f"{draw(seed).backend} {(problem or 'passed').partition(':')[0]}"] += 1
            checked += counts
    for counts in (tally, checked):
        print(", ".join(f"{name} {count}" for name, count in sorted(counts.items())))
    sys.exit(any(not name.endswith("passed") for name in tally))


if __name__ == "__main__":
    main()
