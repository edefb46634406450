"""The rank that the others keep waiting for is named, with its line."""

import json
import os
import re
import subprocess

import pytest

from harness import JOBS, ROOT, workload_file
from harness.marks import TORCH, long

pytestmark = pytest.mark.waits
LINES = workload_file("slow_ranks").read_text().splitlines()


def at(comment):
    [number] = [n for n, line in enumerate(LINES, 1) if line.endswith(f"# {comment}")]
    return f"slow_ranks.py:{number}"


def named(job):
    return job.until(lambda: job.stragglers, "the slow rank")


@pytest.mark.parametrize(
    ("entry", "how"),
    [
        ("cli", "input"),
        *(long("cli", how) for how in ("Python", "hook", "collection", "pause", "FSDP2, hook")),
        *(long(entry, "input") for entry in ("start", "shell", "wrap")),
    ],
)
def test_it_is_told_once_and_is_in_the_report(launch, entry, how):
    if "FSDP2" in how and TORCH < (2, 6):
        pytest.skip("needs FSDP2")
    named(job := launch(entry, "slow_ranks.trains", env={"JOB_HOW": how}))
    job.release()
    assert job.end() == 0, job
    [line], [found], where = job.stragglers, job.report["stragglers"], at(how.split()[-1])
    assert re.search(rf"wait \d+% of the time for rank 1, which spends it at {where}\n", line)
    assert (found["rank"], found["host"], found["where"]) == (1, os.uname().nodename, where)
    assert 0.2 < found["share"] < 1


@pytest.mark.long
def test_a_wait_for_a_loaders_workers_is_called_so(launch):
    [line] = named(job := launch("cli", "slow_ranks.trains", env={"JOB_HOW": "input, workers"}))
    assert line.endswith(f"at {at('workers')}, waiting for its data loader's workers\n")
    job.release()
    assert job.end() == 0, job
    [found] = job.report["stragglers"]
    assert (found["where"], found["awaits_loader"]) == (at("workers"), True)


@pytest.mark.long
def test_every_node_names_its_host_and_show_has_each_ranks_waits(node):
    jobs = [node(n, "static", "slow_ranks.trains", env={"JOB_HOW": "input"}) for n in (0, 1)]
    for job in jobs:
        assert f"for rank 1 on {os.uname().nodename}, which" in named(job)[0]
    shown = json.loads(subprocess.check_output([*JOBS, "show", "--json", str(jobs[1].pid)]))
    assert [each["rank"] for each in shown["stragglers"]] == [1]
    assert shown["ranks"][0]["waiting"] > shown["ranks"][1]["waiting"] + 0.2
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/report.md").read_text()))
    assert set(shown["stragglers"][0]) <= documented


@pytest.mark.long
@pytest.mark.parametrize(
    ("work", "how"), [("trains", "noise"), ("trains", "evaluation"), ("is_a_pipeline", "")]
)
def test_an_even_job_prints_nothing(launch, work, how):
    job = launch("cli", f"slow_ranks.{work}", env={"JOB_HOW": how, "JOB_SECONDS": "45"})
    assert (job.end(), job.stragglers, job.report["stragglers"]) == (0, [], []), job


@pytest.mark.long
@pytest.mark.parametrize("how", ["slow", ""])
def test_the_fewer_samples_of_long_steps_tell_a_slow_rank_from_an_even_one(launch, how):
    job = launch("cli", "slow_ranks.has_long_steps", env={"JOB_HOW": how})
    assert job.end() == 0, job
    found = [(each["rank"], each["where"]) for each in job.report["stragglers"]]
    assert found == [(1, at("a long step"))] * bool(how), job


@pytest.mark.sim
@pytest.mark.parametrize("how", ["host", "GPU"])
def test_on_nccl_a_slow_host_is_named_and_a_slow_gpu_is_not(launch, sim, how):
    env = {**sim, "JOB_BACKEND": "nccl", "JOB_HOW": how, "JOB_SECONDS": "45"}
    assert (job := launch("cli", "slow_ranks.on_a_gpu", env=env)).end() == 0, job
    assert [each["where"] for each in job.report["stragglers"]] == [at("host")] * (how == "host")


@pytest.mark.sim
def test_a_read_of_the_gpu_is_a_wait_as_soon_as_there_is_an_nccl_group(launch, sim):
    job = launch("cli", "slow_ranks.comes_late_to_nccl", env={**sim, "JOB_BACKEND": "nccl"})
    assert (job.end(), job.report["stragglers"]) == (0, []), job


def test_looking_at_a_step_keeps_none_of_its_tensors(launch):
    job = launch("cli", "slow_ranks.drops_its_tensors")
    assert job.end() == 0, job
    assert [event["tensors"] for event in job.events("kept")] == [0, 0]
