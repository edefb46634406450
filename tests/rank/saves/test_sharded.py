"""A checkpoint that several ranks write is of one step, or stays as it was."""

import os

import pytest

from harness import STOPPING, checkpoints
from harness.faults import sigterm
from harness.marks import TORCH

pytestmark = pytest.mark.skipif(TORCH < (2, 5), reason="needs DTensor")
REFUSAL = "not saved: the stop has found the ranks on either side of an optimizer.step()"


@pytest.fixture
def stopped(launch):
    def until_the_end(workload, how, grace=150):
        env = {"JOB_HOW": how, "NCCL_SPAWN_SHUTDOWN_TIMEOUT": grace}
        sigterm(job := launch("cli", f"sharded.{workload}", env=env).wait_for("ready"))
        assert job.end(STOPPING) == 143
        return job

    return until_the_end


@pytest.mark.parametrize(
    "how", ["dcp", "async", "dcp, replicated", "dcp, handler", "gathered", "each", "each, blocked"]
)
def test_ranks_that_are_one_update_apart_write_nothing(stopped, how):
    job = stopped("meets_the_signal", how)
    assert [each for each in job.folder.glob("checkpoint*") if each.is_file()] == [], job
    assert not (job.folder / "checkpoint/.metadata").exists(), job
    assert REFUSAL in job.err


def test_so_it_is_across_nodes(node):
    env = {"JOB_HOW": "dcp"}
    jobs = [node(number, "static", "sharded.meets_the_signal", env=env) for number in (0, 1)]
    sigterm(jobs[0].wait_for("ready"))
    assert [job.end(STOPPING) for job in jobs] == [143, 143]
    assert not jobs[0].events("saved") and REFUSAL in jobs[0].err, jobs[0]


def test_ranks_that_are_level_save(stopped):
    assert checkpoints.saved_by(stopped("meets_the_signal", "dcp, level")) == {"w": [3, 3]}


def test_a_compiled_step_is_not_compiled_again_for_the_count(cli):
    job = cli("""
        import torch
        torch._dynamo.config.error_on_recompile = True
        weight = torch.nn.Parameter(torch.zeros(1))
        weight.grad = -torch.ones(1)
        step = torch.compile(torch.optim.SGD([weight], lr=1).step, backend="eager")
        for _ in range(4):
            step()
        print(weight.item())
    """)
    assert (job.end(), job.out.count("4.0")) == (0, 2), job


@pytest.mark.parametrize("how", ["replicated", "dcp, flag"])
def test_so_does_a_rank_with_the_whole_model_and_one_that_chose_its_moment(stopped, how):
    job = stopped("meets_the_signal", how)
    assert job.ranks("saved") == [0, 1], job


@pytest.mark.parametrize(("how", "value"), [("ends", 1), ("is killed", 0), ("crashes", 0)])
def test_a_save_over_an_old_folder_leaves_one_of_the_two(stopped, how, value):
    job = stopped("saves_over_the_old_folder", how, grace=12 if how == "is killed" else 150)
    assert job.ranks("written") == [0, 1], job
    assert checkpoints.saved_by(job) == {"w0": [value], "w1": [value]}
    assert sorted(os.listdir(job.folder / "checkpoint")) == [
        ".metadata",
        "__0_0.distcp",
        "__1_0.distcp",
    ]
