"""NCCL on the machine's GPUs, which ranks share if there are too few. See scripts/check-gpu."""

import re
from signal import SIGTERM

import pytest

from harness import STOPPING, checkpoints, hardware, until
from harness.faults import Fault, ctrl_c, kill_launcher, release, sigterm
from supervisor.test_faults import CHECKS

pytestmark = pytest.mark.gpu
SLACK = 64 * 2**20


@pytest.mark.parametrize(
    ("entry", "fault"),
    [
        ("cli", Fault("ddp.stuck", ctrl_c, 4, 130, nccl=True)),
        ("start", Fault("ddp.stuck_in_three", sigterm, 4, 143, nccl=True)),
        ("cli", Fault("ddp.unmatched_and_raises", release, 6, 1, nccl=True)),
        ("start", Fault("ddp.raises", release, 8, 1, nccl=True)),
        ("cli", Fault("ddp.segfaults", release, 8, 139, (0,), nccl=True)),
        ("cli", Fault("ddp.stuck", kill_launcher, 7, 137, nccl=True)),
    ],
    ids=lambda each: getattr(each, "name", each),
)
def test_a_fault_ends_well_and_the_memory_comes_back(launch, gpu, entry, fault):
    before = hardware.used_memory() if gpu is hardware.REAL else None
    env = {**gpu, "JOB_ALLOCATE": "0" if before is None else str(2**30)}
    job = launch(entry, fault.workload, env=env).wait_for("ready")
    assert before is None or hardware.used_memory() > before + 2 * 2**30
    fault.apply(job)
    assert job.end(STOPPING) == fault.status, job
    assert job.ranks("finally") == list(fault.cleaned), job
    CHECKS[fault.workload](job, entry)
    if before is not None and fault.inject is kill_launcher:  # nobody waits for the driver
        until(lambda: hardware.used_memory() < before + SLACK, "the memory", STOPPING)
    elif before is not None:
        assert hardware.used_memory() < before + SLACK
        assert {each["state"] for each in job.report["gpus"]} == {"freed"}


def test_a_deadlock_is_proven_and_freed(launch, gpu):
    job = launch("cli", "hangs.all_receive", env={**gpu, "NCCL_SPAWN_HANG_TIMEOUT": "40"})
    assert job.end() == 124, job
    assert job.report["cause"]["deadlock"], job
    assert job.ranks("finally") == [0, 1], job


def test_a_rank_that_is_slow_on_the_host_is_named(launch, gpu):
    job = launch("cli", "slow_ranks.on_a_gpu", env={**gpu, "JOB_HOW": "host"})
    [line] = job.until(lambda: job.stragglers, "the slow rank")
    assert "for rank 1, which spends it at slow_ranks.py:" in line


@pytest.mark.parametrize("workload", ["beside_a_step", "on_the_default_group"])
def test_an_async_save_outlasts_an_abort_beside_it(launch, gpu, workload):
    job = launch("cli", f"saves.async_save_{workload}", env=gpu)
    ctrl_c(job.wait_for("ready").wait_for("writing"))
    assert job.end(STOPPING) == 130
    checkpoints.assert_complete(job)
    assert job.ranks("finally") == [0, 1], job
    assert len(re.findall(r"rank 0: aborted NCCL group 0 .*, since it .* wrong", job.err)) == 1


def test_a_neighbour_that_queues_work_late_saves_nothing(launch, gpu):
    job = launch("cli", "own_saves.neighbours", 3, env={**gpu, "JOB_HOW": "fails, just in time"})
    release(job.wait_for("ready", 3))
    assert job.end(STOPPING) == 3
    assert not job.events("saved"), job
    assert [event["aborted"] for event in job.events("asked")] == [True], job


def test_a_neighbour_with_no_work_keeps_its_save(launch, gpu):
    job = launch("cli", "own_saves.neighbours", 3, env={**gpu, "JOB_HOW": "fails, idle"})
    release(job.wait_for("ready", 3))
    assert job.end(STOPPING) == 3
    assert [(event["rank"], event["value"]) for event in job.events("saved")] == [(2, 3)], job


def test_an_unfinished_collective_is_no_success(launch, gpu):
    job = launch("cli", "ddp.unmatched_at_exit", env=gpu).wait_for("ready")
    assert job.end(STOPPING) == 1
    assert job.report["cause"]["rank"] == 1


@pytest.mark.parametrize("how", ["plain", "compiled"])
def test_a_network_error_does_not_cost_the_grace(launch, gpu, how):
    job = launch("cli", "nccl.stuck_after_a_network_error", env={**gpu, "JOB_HOW": how})
    release(job.wait_for("ready"))
    assert job.end(STOPPING) == 3
    assert (job.ranks("finally"), job.events("read")) == ([1], []), job
    rank = job.report["ranks"][1]
    assert (rank["end"], rank["exit_code"]) == ("stopped", -SIGTERM), job


@pytest.mark.parametrize("how", ["returns", "destroys"])
def test_a_good_job_with_a_live_graph_ends(launch, gpu, how):
    job = launch("cli", "nccl.ends_with_a_graph", env={**gpu, "JOB_HOW": how}).wait_for("read")
    assert job.end(STOPPING) == 0
    assert [event["value"] for event in job.events("read")] == [2, 2]
    assert [rank["end"] for rank in job.report["ranks"]] == ["finished"] * 2


def test_a_rank_stuck_in_a_graph_is_freed(launch, gpu):
    job = launch("cli", "nccl.stuck_in_a_graph", env=gpu).wait_for("ready")
    ctrl_c(job)
    assert job.end(STOPPING) == 130
    assert (job.ranks("finally"), job.events("read")) == ([0, 1], []), job


def test_a_stop_does_not_break_a_capture(launch, gpu):
    job = launch("cli", "nccl.captures_in_a_stop", env=gpu).wait_for("ready")
    sigterm(job)
    assert job.end(STOPPING) == 143
    assert [event["value"] for event in job.events("read")] == [2] * 10, job


def test_an_abort_behind_many_collectives_ends(launch, gpu):
    job = launch("cli", "nccl.stuck_behind_many", env=gpu).wait_for("ready")
    ctrl_c(job)
    assert job.end(STOPPING) == 130
    assert (job.ranks("finally"), job.events("read")) == ([0, 1], []), job
