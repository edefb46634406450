"""Each fault ends as promised, however the ranks were launched, with no process left."""

import time
from signal import SIGINT, SIGTERM

import pytest

from harness import ENTRIES, STOPPING, WRAPPED
from harness.faults import FAULTS, kill_group, kill_launcher, kill_pythons
from harness.marks import needs_backend


def check_freed_by_abort(job, entry):
    assert [event["aborted"] for event in job.events("freed")] == [True]
    assert not job.events("read")
    assert [e["kind"] for e in job.events("caught") if e["rank"] == 1] == ["SystemExit"]
    assert "wrong values" in job.err


def check_not_aborted(job, entry):
    assert [(e["value"], e["aborted"]) for e in job.events("read")] == [(2, False)] * 2


def check_killed(job, entry):
    assert [rank["end"] for rank in job.report["ranks"]] == ["stopped", "killed"]
    assert job.report["ranks"][1]["stack"]


def check_saved(job, entry):
    most = 1 + (entry == "wrap")  # torchrun passes on what a scheduler has sent to its ranks too
    assert [(e["total"], 1 <= e["signals"] <= most) for e in job.events("saved")] == [(2, True)] * 2


def check_raised(job, entry):
    assert (job.report["cause"]["kind"], job.report["cause"]["rank"]) == ("failure", 1)
    if entry != "start":
        assert job.err.endswith("ValueError: boom\n")
    else:
        [error] = job.events("error")
        assert (error["kind"], error["error_index"]) == ("ProcessRaisedException", 1)
        assert error["text"].endswith("ValueError: boom\n")


def check_segfault(job, entry):
    assert f"rank 1 (pid {job.rank_pid(1)}) ended with signal SIGSEGV" in job.err
    if entry == "start":
        [error] = job.events("error")
        assert (error["kind"], error["error_index"]) == ("ProcessExitedException", 1)
        assert error["text"] == "process 1 terminated with signal SIGSEGV"


def check_named(job, entry):
    waited, _, warning = job.err.partition("warning")
    assert "the ranks have ended; waiting up to 8 s for pid " in waited
    assert waited.count("sleep 100") == warning.count("sleep 100") == 2


CHECKS = {
    "ddp.stuck": check_freed_by_abort,
    "ddp.stuck_in_three": check_freed_by_abort,
    "ddp.slow_step": check_not_aborted,
    "plain.blocked": check_killed,
    "plain.holds_gil": check_killed,
    "ddp.saves_on_sigterm": check_saved,
    "ddp.raises": check_raised,
    "ddp.raises_with_children": check_raised,
    "ddp.unmatched_and_raises": check_raised,
    "ddp.segfaults": check_segfault,
    "plain.leaves_a_daemon": check_named,
}


ROWS = [pytest.param(f, "0", id=f.name, marks=[pytest.mark.sim] * f.nccl) for f in FAULTS]
ROWS += [
    pytest.param(f, "1", id=f"{f.name}-network", marks=pytest.mark.sim) for f in FAULTS if f.nccl
]


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(("fault", "network"), ROWS)
def test_fault(launch, request, entry, fault, network):
    check_row(launch, request, entry, fault, network)


@pytest.mark.long
@pytest.mark.parametrize("entry", WRAPPED)
@pytest.mark.parametrize(("fault", "network"), ROWS[: len(FAULTS)])
def test_fault_of_ranks_that_another_has_launched(launch, request, entry, fault, network):
    check_row(launch, request, entry, fault, network)


@pytest.mark.parametrize("entry", ["cli", "shell"])
def test_a_rank_has_the_same_five_seconds_after_its_launchers_death(launch, entry):
    job = launch(entry, "plain.blocked", env={"JOB_IN_A_GROUP": "1"}).wait_for("ready")
    time.sleep(0.5)  # as in Fault.apply
    killed_at = time.monotonic()
    kill_launcher(job)
    assert job.end(STOPPING) == 137
    assert time.monotonic() >= killed_at + 5


def check_row(launch, request, entry, fault, network):
    env = {"JOB_BACKEND": "nccl", **request.getfixturevalue("sim")} if fault.nccl else {}
    env["NCCL_SIM_REMOTE_ERROR"] = network
    env |= {"JOB_IN_A_GROUP": "1", "JOB_ALL_WARM": "1"} if entry in WRAPPED else {}
    job = launch(entry, fault.workload, env=env)
    fault.apply(job)
    if entry == "wrap":  # torchrun's own exit begins only then
        ranks = {event["pid"] for event in job.events("began")}
        job.until(lambda: ranks.isdisjoint(p.pid for p in job.processes()), "their end", STOPPING)
    status = job.end(STOPPING)
    has_own_status = entry in ("start", "wrap") and fault.status == 139
    assert status == (1 if has_own_status else fault.status), job
    if fault.cleaned is not None:
        assert job.ranks("finally") == list(fault.cleaned), job
    if check := CHECKS.get(fault.workload):
        check(job, entry)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("kill", [kill_launcher, kill_group, kill_pythons])
@pytest.mark.cold
def test_sigkill_at_any_moment_of_the_launch(launch, entry, kill):
    jobs = []
    for moment in range(0, 400, 33):
        jobs.append(job := launch(entry, "plain.has_children"))
        time.sleep(moment / 1000)  # the moment is the input here
        kill(job)
    for job in jobs:
        kill(job)  # one that was hit before it was Python, or whose list of pids was stale
        assert job.end(STOPPING) == 137


@pytest.mark.sim
def test_a_users_handler_cannot_save_after_an_abort(launch, sim):
    job = launch("cli", "ddp.stuck_with_own_handler", env={"JOB_BACKEND": "nccl", **sim})
    job.wait_for("ready")
    time.sleep(0.5)  # until it is blocked in the read
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143
    check_freed_by_abort(job, "cli")
    assert not job.events("saved garbage")


@pytest.mark.sim
@pytest.mark.parametrize(
    "extra",
    [
        {"NCCL_SIM_WAIT_FOR_PEERS": "2"},
        {"NCCL_SIM_REMOTE_ERROR": "1"},
    ],
    ids=lambda extra: next(iter(extra)),
)
def test_ranks_stuck_in_each_others_groups_are_freed(launch, sim, extra):
    env = {"JOB_BACKEND": "nccl", "NCCL_SPAWN_SHUTDOWN_TIMEOUT": "200", **sim, **extra}
    job = launch("cli", "ddp.stuck_crosswise", env=env).wait_for("ready")
    job.signal_group(SIGINT)
    assert job.end(STOPPING) == 130
    assert job.ranks("finally") == [0, 1], job
    assert not job.events("read")


def test_a_rank_waiting_in_init_is_freed(launch):
    job = launch("cli", "ddp.waits_for_absent_rank").wait_for("ready")
    job.signal_group(SIGINT)
    assert job.end(STOPPING) == 130
    assert job.ranks("finally") == [0, 1], job


@pytest.mark.sim
@pytest.mark.parametrize("name", ["nccl2", "nccl-lazy"])
@pytest.mark.parametrize("workload", ["ddp.stuck", "ddp.stuck_in_three"])
def test_torchs_newer_nccl_backends_are_freed_too(launch, sim, name, workload):
    needs_backend(name)
    env = {"JOB_BACKEND": name, **sim}
    if name == "nccl-lazy":  # with no proof it has a tenth of the grace, and an abort takes 0.5 s
        env["NCCL_SPAWN_SHUTDOWN_TIMEOUT"] = "20"
    job = launch("cli", workload, env=env).wait_for("ready")
    time.sleep(0.5)  # the moment is the input here: once rank 1 is inside its read
    job.signal_group(SIGINT)
    assert job.end(STOPPING) == 130
    assert job.ranks("finally") == [0, 1], job
    check_freed_by_abort(job, "cli")


@pytest.mark.sim
@pytest.mark.parametrize("how", ["launch", "free", "free beside garbage"])
@pytest.mark.parametrize("syncs", ["0", "1"])
def test_a_rank_in_a_kernel_launch_or_in_the_allocator_is_freed_on_proof(launch, sim, how, syncs):
    env = {"JOB_BACKEND": "nccl", "JOB_HOW": how, **sim}
    env |= {"NCCL_SIM_QUEUE_DEPTH": "16", "NCCL_SIM_FREE_SYNCS": syncs}
    job = launch("cli", "ddp.blocks_behind_a_dead_peer", flags=["--shutdown-timeout=200"], env=env)
    assert job.wait_for("ready", 1).end(STOPPING) == 137
    assert "since it waits for a peer that will never come" in job.err
    assert (job.ranks("finally"), job.events("went on")) == ([0], []), job


@pytest.mark.sim
def test_a_rank_that_goes_on_after_a_long_wait_has_its_own_threshold_for_garbage(launch, sim):
    job = launch("cli", "ddp.stands_still_and_goes_on", env={"JOB_BACKEND": "nccl", **sim})
    assert job.end() == 0
    assert [each["in_time"] for each in job.events("went on")] == [True, True]
