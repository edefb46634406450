"""Runs jobs under random faults. A seed decides a job's entry point, workload, faults and moment.

    scripts/soak faults --jobs 5000          # seeds 0 to 4999
    scripts/soak faults --seeds 17 4242      # replay

Of every 50 seeds, five run on Gloo and one on simulated NCCL, which needs a CUDA build of torch.
Of every 100, six more have their ranks below a shell or under `--wrap torchrun`, one on NCCL.
A seed fixes what is done and when, but not how the kernel schedules it.

A job fails on a survivor, a hang, a false success or failure, a traceback of ours, or harm to a
bystander. Where its faults leave one right answer, it also fails on a wrong cause, a `finally` that
did not run, or an "Exception ignored".
"""

import argparse
import os
import random
import re
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from signal import SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSEGV, SIGSTOP, SIGTERM, SIGUSR1, SIGUSR2
from typing import NamedTuple

import psutil

from harness import WRAPPED, Job, command, is_alive, simulation, until

STOPS = [SIGINT, SIGTERM, SIGHUP, SIGQUIT]
SIGNALS = {
    "launcher": [*STOPS, SIGKILL, SIGUSR1],
    "group": [*STOPS, SIGKILL, SIGUSR2],
    "rank": [*STOPS, SIGKILL, SIGSEGV, SIGSTOP, SIGUSR1],
    "guardian": [*STOPS, SIGKILL],
    "all": [*STOPS, SIGKILL],
}
# With each workload, whether it can end by itself once it is released, and how.
WORKLOADS = {
    "plain": {
        **dict.fromkeys(["plain.waits", "plain.has_children", "plain.leaves_a_daemon"], "succeeds"),
        **dict.fromkeys(["plain.raises", "plain.exits", "plain.segfaults"], "fails"),
        **dict.fromkeys(["plain.blocked", "plain.holds_gil", "plain.steps"], "never"),
        "plain.slow_clean_up": "never",
    },
    "gloo": {
        **dict.fromkeys(["ddp.trains_with_children", "ddp.deadlocks", "ddp.steps"], "never"),
        **dict.fromkeys(["ddp.raises_with_children", "ddp.segfaults"], "fails"),
        "ddp.waits": "succeeds",
    },
    "nccl": {
        **dict.fromkeys(["ddp.stuck", "ddp.stuck_in_three", "ddp.unmatched", "ddp.steps"], "never"),
        **dict.fromkeys(["ddp.raises", "ddp.unmatched_and_raises"], "fails"),
        "ddp.waits": "succeeds",
    },
}
# The ranks that have no `finally`, or that nothing can bring back to it.
NO_FINALLY = {
    **dict.fromkeys(["plain.blocked", "plain.holds_gil"], frozenset([1])),
    **dict.fromkeys(["plain.leaves_a_daemon", "plain.steps"], frozenset(range(3))),
    "plain.slow_clean_up": frozenset(range(3)),
}
# The rank that waits for a peer which runs Python. Below a wrapper, so does a SIGINT to it alone.
WAITS_ALONE = {
    **dict.fromkeys(["ddp.raises", "ddp.raises_with_children", "ddp.segfaults"], 0),
    **dict.fromkeys(["ddp.stuck", "ddp.stuck_in_three"], 1),
    **dict.fromkeys(["ddp.unmatched", "ddp.unmatched_and_raises"], 1),  # in its destroy
}
FAILS_AT_ONCE = {"ddp.unmatched_and_raises"}
ENTRIES = ["cli", "preload", "spawn", "fork", "forkserver", "run"]
HANG = 60
TORCHRUNS_OWN = r"Exception ignored.*\nTraceback.*\n( .*\n)+\S+\.SignalException: "
# A traceback through our code. Those of a rank's forked children end in Ctrl-C, and interleave.
OUR_CRASH = r'  File ".*nccl_spawn/_.*\n(  .*\n)*[\w.]*(Error|Exception)\b'
# Leaves an unrelated process in the launcher's session, as a shell's earlier job would be.
BYSTANDER = ["bash", "-c", 'set -m; sleep 600 & set +m; echo $! > bystander; exec "$@"', "bash"]
NO_GUARDIAN = "from nccl_spawn._system import guardian\nguardian._SHELL = 'exec 3<&0; cat <&3 &'"


class Scenario(NamedTuple):
    backend: str
    entry: str
    workload: str
    nprocs: int
    phase: str  # what the delay counts from: the launch, the ranks being ready, or their release
    delay: float
    faults: list


def draw(seed):
    rng = random.Random(seed)
    backend = "nccl" if seed % 50 == 0 else "gloo" if seed % 10 == 1 else "plain"
    wrapped = "nccl" if seed % 100 == 13 else "gloo" if seed % 20 == 3 else None
    backend, light = wrapped or backend, not wrapped and backend == "plain"
    [entry] = rng.choices(ENTRIES, [14, 3, 1, 1, 0.5, 0.5] if light else [2, 9, 0.5, 3, 0.2, 0.3])
    entry = rng.choice(WRAPPED) if wrapped else entry
    workload = rng.choice(list(WORKLOADS[backend]))
    [phase] = rng.choices(["launch", "ready", "exit"], [4, 4, 2] if light else [0, 3, 1])
    delay = rng.random() ** 2 * (1.5 if phase == "launch" else 0.3 if light else 1)
    targets = rng.choices(list(SIGNALS), [3, 2, 3, 1, 2], k=rng.choices([0, 1, 2], [1, 13, 6])[0])
    faults = [(target, rng.choice(SIGNALS[target]), rng.randrange(12)) for target in targets]
    return Scenario(
        backend, entry, workload, rng.randint(2, 3) if light else 2, phase, delay, faults
    )


def start(scenario, folder, env):
    entry, flags, options = scenario.entry, [], {}
    if entry == "preload":
        entry, flags = "cli", ["--preload", "json" if scenario.backend == "plain" else "torch"]
    elif entry not in ("cli", "run", *WRAPPED):
        entry, options = "start", {"start_method": entry}
    argv = command(entry, scenario.workload, scenario.nprocs, flags, options)
    backend = {} if scenario.backend == "plain" else {"JOB_BACKEND": scenario.backend}
    grace = 15 if entry in WRAPPED else 5  # a rank there may wait 4 s for a proof
    env = {"NCCL_SPAWN_SHUTDOWN_TIMEOUT": grace, "TMPDIR": str(folder), **backend, **env}
    env["NCCL_SPAWN_REPORT"] = "report.json"
    return Job(folder, [*BYSTANDER, *argv], env=env)


def inject(job, bystander, fault, alone):
    """Return what was hit, if the job is now bound to end: a rank's pid, or True."""
    target, signum, choice = fault
    if target == "launcher":
        job.signal(signum)
    elif target == "group":
        job.signal_group(signum)
    elif target == "all":
        everyone = job.pythons() if signum == SIGKILL else job.processes()
        job.send(signum, [each for each in everyone if each != bystander])
    elif target == "guardian":
        # Killing its shell as well is survived only while the supervisor lives to replace it.
        job.send(signum, job.matching("guardian-of-job" if alone else "_system.guardian_main"))
        return False
    else:
        ranks = job.matching("nccl_spawn rank") + job.matching("_rank.script")
        began = [event["pid"] for event in job.events("began")]
        ranks = [*filter(is_rank, ranks)] or [p for p in job.processes() if p.pid in began]
        chosen = ranks[choice % len(ranks) :][:1] if ranks else []
        job.send(signum, chosen)
        return bool(chosen) and signum != SIGSTOP and chosen[0].pid
    return signum not in (SIGUSR1, SIGUSR2)


def is_rank(process):
    """As opposed to a rank's child that still has its title, between fork and exec."""
    with suppress(OSError, psutil.Error):
        return os.getsid(process.pid) == process.pid
    return False


def has_left_the_shell(job):
    """Until then a SIGQUIT would be lost, since bash ignores it."""
    with suppress(psutil.NoSuchProcess):
        return psutil.Process(job.pid).name() != "bash"
    return True


def has_our_handlers(job):
    """Whether the launcher blocks or catches SIGTERM, which Python alone does not."""
    with suppress(OSError):
        masks = re.findall(r"Sig(?:Blk|Cgt):\s*(\w+)", Path(f"/proc/{job.pid}/status").read_text())
        is_python = "python" in os.readlink(f"/proc/{job.pid}/exe")
        return is_python and any(int(mask, 16) >> (SIGTERM - 1) & 1 for mask in masks)
    return False


def check_clean_up_and_blame(job, scenario, hits):
    """Where the faults leave only one right answer."""
    faults = [signum for target, signum, _ in scenario.faults if target != "guardian"]
    if scenario.phase != "ready" or faults.count(SIGINT) > 1:
        return None
    ending, cause = WORKLOADS[scenario.backend][scenario.workload], None
    spared = set(range(scenario.nprocs))
    if faults and set(faults) <= set(STOPS):
        cause = "signal", job.report["cause"]["rank"]
    elif faults in ([SIGKILL], [SIGSEGV]) and hits[0] is not True:
        [victim] = [each["rank"] for each in job.events("began") if each["pid"] == hits[0]]
        cause, spared = ("failure", victim), spared - {victim}
    elif not faults and ending == "fails":
        cause, spared = ("failure", 1), spared - {1}
    elif faults:
        return None
    if scenario.workload in FAILS_AT_ONCE and faults:
        return None
    if cause and (job.report["cause"]["kind"], job.report["cause"]["rank"]) != cause:
        return "wrong blame"
    if spared - NO_FINALLY.get(scenario.workload, set()) - set(job.ranks("finally")):
        return "no finally"
    return None


def play(job, scenario, bystander):
    """Carry the scenario out, and return what went wrong, if anything did."""
    ending = WORKLOADS[scenario.backend][scenario.workload]
    if scenario.phase != "launch":
        job.wait_for("ready", scenario.nprocs)
    if scenario.phase == "exit":
        job.release()
    time.sleep(scenario.delay)
    alone = len(scenario.faults) == 1
    early = scenario.phase == "launch" and not has_our_handlers(job)
    hits = {n: inject(job, bystander, fault, alone) for n, fault in enumerate(scenario.faults)}
    waiter = WAITS_ALONE.get(scenario.workload) if scenario.entry in WRAPPED else None
    patient = None if waiter is None else (SIGINT, job.rank_pid(waiter))
    held = [n for n, hit in hits.items() if (scenario.faults[n][1], hit) == patient]
    fatal = [scenario.faults[n] for n, hit in hits.items() if hit and n not in held]
    stopped_rank = any(signum == SIGSTOP for _, signum, _ in scenario.faults)
    # A signal to a stopped rank waits for it to continue, as with any process.
    doomed = any(target != "rank" or not stopped_rank for target, _, _ in fatal)
    if not doomed and (ending == "never" or stopped_rank or held):
        job.signal(SIGTERM)
        doomed = True
    elif not doomed:
        job.release()

    def over():
        if early and re.search(r"Exception ignored.*\nKeyboardInterrupt", job.err, re.S):
            job.signal(SIGTERM)  # Python itself dropped a Ctrl-C, before any code of ours ran
        time.sleep(0.05)
        return job.status is not None and not set(job.processes()) - {bystander}

    try:
        until(over, "the end", HANG)
    except TimeoutError:
        return "hang" if job.status is None else "survivor"
    if not is_alive(bystander) or bystander.status() == psutil.STATUS_STOPPED:
        return "bystander harmed"
    finished = len(job.events("returned")) == scenario.nprocs
    if job.status == 0 and (not finished or (doomed and scenario.phase != "exit")):
        return "false success"
    harmless = all(target == "guardian" for target, _, _ in scenario.faults)
    if job.status != 0 and harmless and ending == "succeeds":
        return "false failure"
    if re.search(OUR_CRASH, job.err):
        return "crash of ours"
    # As under torchrun, a rank's child then gets the launcher's Ctrl-C too, perhaps at its exit.
    twice = "children" in scenario.workload and ("all", SIGINT) in [f[:2] for f in scenario.faults]
    # We cannot know that a wrapped torchrun has had a signal too, so ours may find it at its exit.
    err = (
        re.sub(TORCHRUNS_OWN, "", job.err) if "all" in [f[0] for f in scenario.faults] else job.err
    )
    is_ignored = scenario.phase == "ready" and "Exception ignored" in err and not twice
    if "wakeup fd" in job.err or is_ignored:
        return "exception ignored"
    return check_clean_up_and_blame(job, scenario, list(filter(None, hits.values())))


def run(seed, env=None):
    """Return None, or what went wrong."""
    scenario = draw(seed)
    with tempfile.TemporaryDirectory(prefix="soak") as folder:
        job = start(scenario, Path(folder, "job"), env or {})
        try:
            path = job.folder / "bystander"
            bystander = psutil.Process(
                int(until(lambda: path.exists() and path.read_text(), "bash"))
            )
            until(lambda: has_left_the_shell(job), "the launcher")
            problem = play(job, scenario, bystander)
            return problem and f"{problem}: seed {seed}, {scenario}\n{job}"
        except (AssertionError, TimeoutError) as error:
            return f"did not start: seed {seed}, {scenario}\n{error}"
        finally:
            job.close()


def without_guardian(folder):
    Path(folder, "sitecustomize.py").write_text(NO_GUARDIAN)
    return {"PYTHONPATH": str(folder)}


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--jobs", type=int, default=200)
    parser.add_argument("--first", type=int, default=0, help="the first seed")
    parser.add_argument("--seeds", type=int, nargs="+")
    parser.add_argument("--only", choices=list(WORKLOADS), nargs="+", default=list(WORKLOADS))
    parser.add_argument(
        "--parallel", type=int, default=8 * psutil.cpu_count(), help="keeps the cores busy"
    )
    parser.add_argument("--no-guardian", action="store_true", help="show that the soak can fail")
    options = parser.parse_args()
    seeds = options.seeds or range(options.first, options.first + options.jobs)
    seeds = [seed for seed in seeds if draw(seed).backend in options.only]
    tally = Counter()
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(options.parallel) as pool:
        env = without_guardian(folder) if options.no_guardian else {}
        nccl = {}
        if any(draw(seed).backend == "nccl" for seed in seeds):
            if not simulation.is_available():
                parser.error(
                    "simulated NCCL needs a CUDA 13 build of torch; or use --only plain gloo"
                )
            nccl = simulation.build(folder)

        def one(seed):
            backend = draw(seed).backend
            problem = run(seed, {**env, **(nccl if backend == "nccl" else {})})
            if problem:
                print(problem, flush=True)
            return backend, problem.partition(":")[0] if problem else "passed"

        for done, result in enumerate(pool.map(one, seeds), start=1):
            tally[result] += 1
            if done % 250 == 0 or done == len(seeds):
                print(
                    done,
                    "jobs:",
                    ", ".join(f"{b} {r} {n}" for (b, r), n in sorted(tally.items())),
                    flush=True,
                )
    sys.exit(any(result != "passed" for _, result in tally))


if __name__ == "__main__":
    main()
