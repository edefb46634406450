"""All ranks leave the loop on the same step."""

import re
import sys
from signal import SIGINT, SIGKILL, SIGTERM

import pytest

import nccl_spawn

from harness import CLI, ROOT, STOPPING
from harness.marks import ONE_ENTRY, rounds

EXAMPLE = ROOT / "examples/train_ddp.py"


def test_outside_a_job_nothing_has_stopped():
    assert nccl_spawn.should_stop() is False
    assert nccl_spawn.aborted() is False


@rounds(20, 200)
def test_four_uneven_ranks_agree_at_each_of_many_signals(python, rounds):
    job = python(f"""
        import ddp, events, nccl_spawn, os, random, signal, torch.multiprocessing as mp
        import contextlib, time
        def work(rank, ready):
            events.rank = rank
            os.environ["RANK"] = str(rank)
            ddp.emit = lambda name, **facts: events.emit(name, **facts) if facts else ready.wait()
            ddp.clean_up = contextlib.nullcontext
            ddp.steps(rank)
        os.environ.update(WORLD_SIZE="4", MASTER_ADDR="127.0.0.1")
        os.environ["MASTER_PORT"] = os.environ["JOB_PORT"]
        random.seed(1)
        for _ in range({rounds}):
            ready = mp.get_context("fork").Barrier(5)
            context = nccl_spawn.start(work, (ready,), 4, join=False, start_method="fork")
            ready.wait(60)
            time.sleep(random.random() * 0.05)
            os.kill(random.choice(context.pids()), random.choice([signal.SIGINT, signal.SIGTERM]))
            try:
                while not context.join():
                    pass
            except mp.ProcessExitedException:
                assert [each.exitcode for each in context.processes] == [0] * 4
            else:
                raise AssertionError("a job that was stopped passed for a success")
    """)
    assert job.end(400) == 0, job
    left = job.events("left")
    assert len(left) == 4 * rounds
    assert {event["total"] for event in left} == {4}
    assert all(
        len({event["step"] for event in left[i : i + 4]}) == 1 for i in range(0, len(left), 4)
    )
    assert len({event["step"] for event in left}) > 1


@pytest.mark.parametrize("entry", ["cli", "start"])
def test_a_signal_to_the_launcher_lets_the_ranks_save_together(launch, backend, entry):
    job = launch(entry, "ddp.steps", env=backend).wait_for("ready")
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143
    first, second = job.events("left")
    assert (first["step"], first["total"]) == (second["step"], 2)


def test_ranks_whose_supervisor_has_died_leave_the_loop(launch):
    job = launch("cli", "plain.steps").wait_for("ready")
    job.signal(SIGKILL)
    job.end(STOPPING)
    assert job.ranks("left") == [0, 1]


@pytest.mark.parametrize("entry", ONE_ENTRY)
def test_the_example_learns_stops_on_ctrl_c_and_resumes_to_the_same_weights(
    spawn, python, tmp_path, entry
):
    def train(launcher, checkpoint, steps):
        argv = [*launcher, EXAMPLE, "--steps", steps, "--checkpoint", tmp_path / checkpoint]
        return spawn(argv, env={"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "1"})

    command_line = [*CLI, "--nproc-per-node=2"]
    first = command_line if entry == "cli" else [sys.executable]
    stopped = train(first, "broken.pt", 10**6).wait_for_output("0: loss")
    stopped.signal_group(SIGINT)
    assert stopped.end(STOPPING) == 130
    steps = int(re.search(r"ended after step (\d+)", stopped.out)[1]) + 100
    resumed, unbroken = (
        train(command_line, "broken.pt", steps),
        train(command_line, "whole.pt", steps),
    )
    assert (resumed.end(), unbroken.end()) == (0, 0)
    assert "step 1:" not in resumed.out
    losses = [float(loss) for loss in re.findall(r"loss (\S+)", unbroken.out)]
    assert losses[-1] < losses[0] / 2
    compared = python("""
        import torch
        first, second = (torch.load(f"../{name}.pt")["model"] for name in ("broken", "whole"))
        assert all(torch.equal(first[name], second[name]) for name in second)
    """)
    assert compared.end() == 0, compared
