"""A checkpoint that several ranks write is of one step, or stays as it was."""

import os

import pytest

from harness import STOPPING, checkpoints
from harness.faults import ctrl_c, sigterm
from harness.marks import TORCH, long

pytestmark = pytest.mark.skipif(TORCH < (2, 5), reason="needs DTensor")
REFUSAL = "not saved: the stop has found the ranks on either side of an optimizer.step()"


@pytest.fixture
def stopped(launch):
    def until_the_end(workload, how, grace=150, **env):
        env |= {"JOB_HOW": how, "NCCL_SPAWN_SHUTDOWN_TIMEOUT": grace}
        sigterm(job := launch("cli", f"sharded.{workload}", env=env).wait_for("ready"))
        assert job.end(STOPPING) == 143
        return job

    return until_the_end


COMPILED = ["dcp, compiled", "dcp, compiled, own, replicated"]


@pytest.mark.parametrize(
    "how",
    [
        *["dcp", "async", "dcp, replicated", "dcp, handler", "gathered", "each", "each, blocked"],
        *map(long, ["dcp, uneven", *COMPILED]),
    ],
)
def test_ranks_that_are_one_update_apart_write_nothing(stopped, how):
    job = stopped("meets_the_signal", how)
    assert [each for each in job.folder.glob("checkpoint*") if each.is_file()] == [], job
    assert not (job.folder / "checkpoint/.metadata").exists(), job
    assert REFUSAL in job.err


@pytest.mark.parametrize(("how", "saved"), [("dcp", []), ("dcp, trains", [0, 1])])
def test_that_holds_after_they_have_caught_it_until_they_train_on(launch, how, saved):
    job = launch("cli", "sharded.goes_on_after_the_signal", env={"JOB_HOW": how})
    ctrl_c(job.wait_for("ready"))
    assert (job.end(STOPPING), job.ranks("saved")) == (130, saved), job
    assert (REFUSAL in job.err) == (not saved)


@pytest.mark.parametrize("how", ["DTensor", "by hand", "DTensor, dcp"])
def test_nor_does_one_whose_gathers_were_paired_with_those_of_a_peers_step(stopped, how):
    job = stopped("gathers_beside_a_step", how)
    assert not (job.folder / "checkpoint").exists(), job
    assert "not saved: the stop has found the ranks at different collectives" in job.err


@pytest.mark.parametrize("how", ["DTensor, level", "by hand, level"])
def test_ranks_that_were_at_one_collective_gather_and_save(stopped, how):
    job = stopped("gathers_beside_a_step", how)
    assert [each["values"] for each in job.events("saved")] == [[[1] * 4, [2] * 4]] * 2, job


def test_so_do_those_whose_async_save_was_under_way(stopped):
    job = stopped("saves_after_an_async_save", "async")
    assert checkpoints.saved_by(job) == {"w0": [1], "w1": [1]}


@pytest.mark.parametrize("caches_plans", [None, long("1")])
def test_the_old_folder_is_whole_while_the_new_shards_are_written(launch, caches_plans):
    """A scheduler may kill every process, so that nobody is left to put anything back."""
    if caches_plans and TORCH < (2, 7):
        pytest.skip("needs torch 2.7")
    env = {"JOB_HOW": "is killed", "JOB_CACHES": caches_plans}
    job = launch("cli", "sharded.saves_over_the_old_folder", env=env)
    sigterm(job.wait_for("ready"))
    assert checkpoints.saved_by(job.wait_for("written")) == {"w0": [0], "w1": [0]}


def test_so_it_is_across_nodes(node):
    env = {"JOB_HOW": "dcp"}
    jobs = [node(number, "static", "sharded.meets_the_signal", env=env) for number in (0, 1)]
    sigterm(jobs[0].wait_for("ready"))
    assert [job.end(STOPPING) for job in jobs] == [143, 143]
    assert not jobs[0].events("saved") and REFUSAL in jobs[0].err, jobs[0]


def test_ranks_that_are_level_save(stopped):
    assert checkpoints.saved_by(stopped("meets_the_signal", "dcp, level")) == {"w": [3, 3]}


@pytest.mark.long
@pytest.mark.parametrize("how", ["dcp, uneven", *COMPILED])
def test_they_do_after_uneven_inputs_and_with_a_compiled_step(stopped, how):
    assert stopped("meets_the_signal", f"{how}, level").ranks("saved") == [0, 1]


@pytest.mark.sim
@pytest.mark.parametrize(("how", "saved"), [("dcp, graph", []), ("dcp, graph, level", [0, 1])])
def test_a_cuda_graphs_updates_count_too(stopped, sim, how, saved):
    job = stopped("meets_the_signal", f"{how}, replicated", **sim)
    assert job.ranks("saved") == saved, job


@pytest.mark.long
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
