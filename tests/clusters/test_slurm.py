"""On a real SLURM of three nodes, which each test has to itself."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from harness import ROOT, TESTS, workload_file
from harness.commands import WORKLOADS
from harness.marks import needs
from harness.waiting import until

pytestmark = pytest.mark.slurm
PER_NODE, PER_RANK, REQUEUES = re.findall(
    r"```sh\n(#!/bin/bash\n.*?)```", (ROOT / "docs/schedulers.md").read_text(), re.S
)
STYLES = pytest.mark.parametrize("script", [PER_NODE, PER_RANK], ids=["per node", "per rank"])


class Cluster:
    def __init__(self, folder, kill_wait):
        self.folder = folder
        shutil.copy(workload_file("resumes"), folder / "train.py")
        (folder / "events").touch()
        self.env = {
            **os.environ,
            "DIR": str(folder / "slurm"),
            "KILLWAIT": str(kill_wait),
            "LIFE": "600",
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "PYTHONPATH": os.pathsep.join(map(str, WORKLOADS)),
            "JOB_EVENTS": str(folder / "events"),
            "GLOO_SOCKET_IFNAME": "lo",
            "RES_OPTIONS": "attempts:0",
        }

    def control(self, *argv, **env):
        argv = [TESTS / "clusters/slurm.sh", *argv]
        options = {"cwd": self.folder, "env": {**self.env, **env}, "timeout": 120}
        done = subprocess.run(argv, capture_output=True, text=True, **options)
        assert done.returncode == 0, done
        return done.stdout

    def run(self, *argv, **env):
        return self.control("run", *argv, **env)

    def submit(self, script, how="", flags=()):
        (self.folder / "job.sh").write_text(script)
        self.job = self.run("sbatch", "--parsable", *flags, "job.sh", JOB_HOW=how).strip()
        return self

    @property
    def log(self):
        return "".join(each.read_text() for each in sorted(self.folder.glob("slurm-*.out")))

    def events(self, name):
        lines = map(json.loads, (self.folder / "events").read_text().split("\n")[:-1])
        return sorted((each for each in lines if each["name"] == name), key=lambda e: e["rank"])

    def wait_for(self, name, count):
        until(lambda: len(self.events(name)) >= count, lambda: f"{count} {name}\n{self.log}")
        return self

    def field(self, name):
        return re.search(rf"\b{name}=(\S+)", self.run("scontrol", "show", "job", self.job))[1]

    def end(self):
        until(lambda: not self.run("squeue", "-h"), lambda: f"the job's end\n{self.log}", 240)
        until(lambda: not self.leftovers(), self.leftovers, 24)
        return self.field("JobState")

    def leftovers(self):
        return re.findall(r".*(?:nccl.spawn|guardian|sleep 200).*", self.run("ps", "-eo", "args"))


@pytest.fixture
def slurm(request, tmp_path_factory):
    if os.geteuid() or not shutil.which("sbatch"):
        pytest.skip("needs root, and Debian's slurmctld, slurmd, slurm-client and munge")
    folder = tmp_path_factory.mktemp("s")  # a short path, for the sockets in it
    cluster = Cluster(folder, getattr(request, "param", 30))
    try:
        cluster.control("up")
        yield cluster
    finally:
        cluster.control("down")


@STYLES
def test_the_documented_scripts_make_one_job_of_six_ranks(slurm, script):
    assert slurm.submit(script).end() == "COMPLETED", slurm.log
    places = [
        tuple(each[name] for name in ("host", "GROUP_RANK", "LOCAL_RANK", "LOCAL_WORLD_SIZE"))
        for each in slurm.events("began")
    ]
    assert places == [(f"n{node + 1}", node, local, 2) for node in range(3) for local in range(2)]
    assert [each["total"] for each in slurm.events("met")] == [6] * 6
    [line] = re.findall("nccl_spawn: (?!waiting for the other).*", slurm.log)
    assert re.fullmatch(
        r"nccl_spawn: SLURM step 1.0: 3 nodes, .*, meeting at n1:\d+ \[.* n1]", line
    )


def test_steps_at_once_on_parts_of_a_job_do_not_meet(slurm):
    script = """#!/bin/bash
        srun --overlap -N2 -n2 -w n2,n3 nccl-spawn train.py &
        srun --overlap -N2 -n2 -w n2,n3 nccl-spawn train.py & wait"""
    slurm.submit(script, "waits", ["-N3"]).wait_for("met", 4)
    (slurm.folder / "events.gate").touch()
    assert slurm.end() == "COMPLETED", slurm.log
    assert [each["host"] for each in slurm.events("began")] == ["n2", "n2", "n3", "n3"]
    assert len({each["MASTER_PORT"] for each in slurm.events("began")}) == 2


def test_without_srun_or_with_standalone_it_is_one_node(slurm):
    script = """#!/bin/bash
        nccl-spawn --nproc-per-node 2 train.py; srun nccl-spawn --standalone train.py"""
    assert slurm.submit(script, flags=["-N2"]).end() == "COMPLETED", slurm.log
    assert sorted(each["total"] for each in slurm.events("met")) == [1, 1, 2, 2]
    assert "srun's task is" not in slurm.log
    assert slurm.log.count("2 ranks have one CPU between them") == 1


def test_a_shell_above_us_gets_a_warning_and_a_sweep_may_not_requeue(slurm):
    script = "#!/bin/bash\nsrun bash -c 'nccl-spawn --standalone --requeue train.py | cat'"
    slurm.submit(script, flags=["-N2"]).end()
    assert slurm.log.count("warning: srun's task is bash") == 1 and not slurm.events("began")
    assert re.search(r"error: --requeue would end all 2 tasks.* n2]", slurm.log), slurm.log


@STYLES
def test_the_cause_is_told_once(slurm, script):
    assert slurm.submit(script, "raises", ["-N2"]).end() == "FAILED"
    assert slurm.log.count("ValueError: invalid literal") == 1, slurm.log
    assert re.search(r"rank 3 \(pid \d+ on n2\) raised ValueError \[", slurm.log)


@STYLES
def test_so_is_a_verdict_and_the_job_restarts(slurm, script):
    flags = "--hang-timeout 200 --max-restarts 1 --log-dir logs train.py"
    slurm.submit(script.replace("train.py", flags), "deadlocks at first", ["-N2"])
    assert slurm.end() == "COMPLETED", slurm.log
    assert [slurm.log.count(each) for each in ("deadlock: ", "stopped at a", "restart 1")] == [
        1
    ] * 3
    folder = next(slurm.folder.glob("logs/1.0_n2_*"))
    assert "deadlock: " in (folder / "nccl_spawn.log").read_text()
    story = slurm.run("nccl-jobs", "show", folder / "report.json")
    assert re.search(r"attempt 1 of 2.*status 124(?s:.*)dist.recv(?s:.*)attempt 2 of 2", story)


@STYLES
def test_scancel_lets_the_ranks_save_and_does_not_requeue(slurm, script):
    slurm.submit(script.replace("train.py", "--requeue train.py"), "trains", ["-N2"])
    slurm.wait_for("ready", 4).run("scancel", slurm.job)
    assert slurm.end() == "CANCELLED"
    assert len(slurm.events("saved")) == 4 and "requeue" not in slurm.log, slurm.log
    assert slurm.log.count("stopped by SIGTERM [") == 1, slurm.log
    assert len({each["step"] for each in slurm.events("saved")}) == 1


@pytest.mark.parametrize("slurm", [12], indirect=True)
def test_the_cause_and_the_report_are_out_before_the_clusters_sigkill(slurm):
    slurm.submit(REQUEUES, "ignores the signal").wait_for("ready", 4).run("scancel", slurm.job)
    assert slurm.end() == "CANCELLED"
    assert "waiting up to 9 s" in slurm.log and "stopped by SIGTERM" in slurm.log, slurm.log
    assert len(list(slurm.folder.glob("logs/*/report.json"))) == 2


@pytest.mark.waits
def test_at_the_time_limit_they_save(slurm):
    slurm.submit(PER_NODE, "trains", ["--time=1", "-N2"])
    assert (slurm.end(), len(slurm.events("saved"))) == ("TIMEOUT", 4), slurm.log


@pytest.mark.waits
def test_the_warning_saves_and_requeues_and_the_job_resumes(slurm):
    """SLURM sends the warning, so the limit is lowered once the ranks are at work."""
    slurm.submit(REQUEUES, "trains").wait_for("ready", 4)
    slurm.run("scontrol", "update", f"JobId={slurm.job}", "TimeLimit=5")
    until(lambda: "is requeued" in slurm.log or slurm.field("Restarts") == "1", lambda: slurm.log)
    slurm.run("scontrol", "update", f"JobId={slurm.job}", "TimeLimit=60")
    assert (slurm.end(), slurm.field("Restarts")) == ("COMPLETED", "1"), slurm.log
    steps = sorted({each["step"] for each in slurm.events("saved")})
    assert steps == [steps[0], steps[0] + 5] and slurm.log.count("stopped by SIGUSR1") == 1


@pytest.mark.parametrize("how", ["fails in its save", "slowly", "forbidden"])
def test_not_after_a_failure_or_scancel_and_a_refusal_is_told(slurm, how):
    slurm.submit(REQUEUES, f"trains, {how}", ["--no-requeue"] * (how == "forbidden"))
    slurm.wait_for("ready", 4).run("scancel", "--signal=USR1", slurm.job)
    if how == "slowly":
        until(lambda: re.search(r"waiting up to 14\d\d\d", slurm.log), lambda: slurm.log)
        slurm.run("scancel", slurm.job)
        (slurm.folder / "events.gate").touch()
    assert slurm.end() == ("CANCELLED" if how == "slowly" else "FAILED"), slurm.log
    assert slurm.field("Restarts") == "0"
    assert ("could not be requeued: " in slurm.log) == (how == "forbidden"), slurm.log
    assert ("is not requeued" in slurm.log) == (how != "forbidden"), slurm.log


def test_lightnings_own_requeue_works(slurm):
    needs("lightning")
    script = "#!/bin/bash\nexec srun nccl-spawn train.py"
    slurm.submit(script, "lightning", ["--nodes=2", "--ntasks-per-node=1", "--open-mode=append"])
    slurm.wait_for("ready", 2).run("scancel", "--signal=USR1", slurm.job)
    slurm.wait_for("ready", 4)
    assert (slurm.end(), slurm.field("Restarts")) == ("COMPLETED", "1"), slurm.log
    assert max(each["first"] for each in slurm.events("ready")) > 0
