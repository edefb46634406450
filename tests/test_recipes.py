"""The scripts of docs/recipes.md, as they stand there."""

import re
import sys
from signal import SIGTERM

import pytest

from harness import CLI, ROOT, STOPPING
from harness.marks import needs


def recipe(heading):
    text = (ROOT / "docs/recipes.md").read_text()
    return re.search(rf"^## {heading}\n.*?```\w+\n(.*?)```", text, re.S | re.M)[1]


def steps(job):
    return [int(each) for each in re.findall(r"step (\d+)\.", job.out)]


@pytest.mark.parametrize(
    ("heading", "library"),
    [
        ("Checkpoints", "torch"),
        pytest.param("Lightning", "lightning", marks=pytest.mark.clients),
        pytest.param("Trainer", "transformers", marks=pytest.mark.clients),
    ],
)
def test_a_stopped_job_goes_on_from_its_last_step(spawn, write, tmp_path, heading, library):
    needs(library)
    flags = recipe("What to preload").split()[1:-1] if heading == "Trainer" else ["--nproc=2"]
    argv = [*CLI, *flags, write(recipe(heading))]
    env, last = {"HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}, 0
    for _ in range(2):
        job = spawn(argv, env=env, cwd=tmp_path)
        job.until(lambda job=job: len(steps(job)) > 6, "some steps")
        job.signal(SIGTERM)
        assert job.end(STOPPING) == 143, job
        assert min(steps(job)) == last + 1, job
        last = max(steps(job))


@pytest.mark.clients
def test_hydra_gets_its_overrides_and_its_error_comes_last(spawn, write):
    needs("hydra")
    argv = [*CLI, "--nproc-per-node=2", write(recipe("Hydra")), "hydra.run.dir=one"]
    good, bad = (spawn([*argv, override]) for override in ("+batch=64", "+batch=many"))
    assert (good.end(), good.out.count("32"), good.err) == (0, 2, ""), good
    assert (good.folder / "one/.hydra/config.yaml").exists()
    assert bad.end() == 1
    last = bad.err.rpartition("nccl_spawn: ")[2]
    assert "ended with exit code 1, after TypeError" in last, bad
    assert "config.batch //" in last
    assert last.endswith("TypeError: unsupported operand type(s) for //: 'str' and 'int'\n")


def test_run_takes_a_function_that_has_no_file_and_start_points_to_it(spawn):
    text = recipe("Notebooks")
    with_start = text.replace("nccl_spawn.run", "nccl_spawn.start")
    good, bad = (spawn([sys.executable, "-c", each]) for each in (text, with_start))
    assert (good.end(), good.out.splitlines()[-1]) == (0, "[3, 3]"), good
    assert bad.end() == 1
    assert re.match(r"_pickle.PicklingError: .* nccl_spawn.run ", bad.err.splitlines()[-1]), bad
