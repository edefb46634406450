"""The check of GPU memory, through NVIDIA's real bindings and a stand-in for its library."""

import ctypes
import os
import re
import shutil
import subprocess
import sys
import time
from signal import SIGTERM

import pytest

from gpu import check_gpu
from harness import ROOT, STOPPING, TESTS

GIB = 2**30
TENANT = 2**22 + 1  # above any real pid
SCRIPT = """
    import events, nccl_spawn, os, sys
    def work(rank):
        events.rank = rank
        held = [open(f"{os.environ['DEVICES']}/nvidia{minor}") for minor in (0, 1)]
        events.emit("began")
        events.gate()
    if __name__ == "__main__":
        from nccl_spawn._system import device_files
        device_files.FOLDER = os.environ["DEVICES"]
        if "NO_BINDINGS" in os.environ:
            sys.modules["pynvml"] = None
        nccl_spawn.start(work, report="report.json")
        assert "libcuda" not in open("/proc/self/maps").read()
"""


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    pytest.importorskip("pynvml")
    if not shutil.which("cc"):
        pytest.skip("needs a C compiler")
    folder = tmp_path_factory.mktemp("nvml")
    output = folder / "libnvidia-ml.so.1"
    subprocess.run(
        ["cc", "-shared", "-fPIC", TESTS / "supervisor/stand_in_nvml.c", "-o", output], check=True
    )
    return folder


class Machine:
    def __init__(self, folder, library, python, **env):
        for name in ("nvidiactl", "nvidia0", "nvidia1", "readings"):
            (folder / name).touch()
        self.state, self.readings = folder / "state", folder / "readings"
        self.set(GIB, TENANT)
        env.update(NVML_STATE=self.state, NVML_READINGS=self.readings, DEVICES=folder)
        self.job = python(SCRIPT, env={**env, "LD_LIBRARY_PATH": library}).wait_for("began", 1)
        self.pid = self.job.rank_pid(0)

    def set(self, used, *pids):
        self.state.with_suffix(".new").write_text(" ".join(map(str, [used, *pids])))
        self.state.with_suffix(".new").rename(self.state)

    def await_reading(self, used):
        self.job.until(lambda: str(used) in self.readings.read_text().split(), "a reading")

    def await_another_reading(self):
        readings = len(self.readings.read_text())
        self.job.until(lambda: len(self.readings.read_text()) > readings, "another reading")

    def allocate(self, *pids):
        self.await_reading(GIB)
        self.set(3 * GIB, TENANT, *pids)
        self.await_reading(3 * GIB)

    def verdict(self):
        self.job.release()
        assert self.job.end() == 0, self.job
        [gpu] = self.job.report["gpus"]
        assert (gpu["number"], gpu["uuid"]) == (1, "GPU-stand-in-1")
        assert f"GPU 1 {gpu['state']}" in self.job.err
        return gpu


@pytest.fixture
def machine(tmp_path, library, python):
    return Machine(tmp_path, library, python)


@pytest.mark.parametrize("visible", [True, False])
def test_it_waits_for_a_driver_that_frees_late(machine, visible):
    machine.allocate(*[machine.pid] * visible)
    machine.job.release()
    machine.job.until(lambda: not machine.job.matching("nccl_spawn rank"), "the rank's end")
    machine.await_another_reading()
    machine.set(GIB, TENANT)
    assert machine.verdict()["state"] == "freed"


def test_memory_still_listed_under_our_pid_is_held(machine):
    machine.allocate(machine.pid)
    gpu = machine.verdict()
    assert (gpu["state"], gpu["holders"]) == ("held", [machine.pid])


def test_another_tenants_memory_is_no_leak_of_ours(machine):
    machine.allocate(machine.pid)
    machine.set(5 * GIB, TENANT)
    assert machine.verdict()["state"] == "freed"


def test_with_hidden_pids_memory_that_stays_is_unknown(machine):
    machine.allocate()
    gpu = machine.verdict()
    assert gpu["state"] == "unknown"
    assert "2.0 GiB more" in gpu["detail"]


@pytest.mark.parametrize("visible", ["0", "GPU-stand-in-0"])
def test_a_neighbours_gpu_is_not_judged_although_it_is_open(tmp_path, library, python, visible):
    machine = Machine(tmp_path, library, python, CUDA_VISIBLE_DEVICES=visible)
    machine.allocate()
    machine.job.release()
    assert (machine.job.end(), machine.job.report["gpus"], machine.job.err) == (0, [], "")


def test_nor_where_nvml_lists_us_on_another(tmp_path, library, python):
    machine = Machine(tmp_path, library, python, NVML_ON_FIRST=tmp_path / "first")
    (tmp_path / "first").write_text(f"0 {machine.pid}")
    machine.allocate()
    machine.await_another_reading()
    (tmp_path / "first").unlink()
    machine.job.release()
    assert machine.job.end() == 0
    assert [(gpu["number"], gpu["state"]) for gpu in machine.job.report["gpus"]] == [(0, "freed")]


def test_without_the_bindings_an_opened_gpu_is_unknown(tmp_path, library, python):
    job = Machine(tmp_path, library, python, NO_BINDINGS="1").job
    job.signal(2)
    job.end()
    assert [gpu["state"] for gpu in job.report["gpus"]] == ["unknown", "unknown"]
    assert "install nvidia-ml-py" in job.err


@pytest.mark.parametrize(("listed", "state"), [(True, "held"), (False, "unknown")])
def test_a_gpu_with_no_memory_figure_is_still_reported(tmp_path, library, python, listed, state):
    machine = Machine(tmp_path, library, python, NVML_NO_FIGURE="1")
    machine.allocate(*[machine.pid] * listed)
    machine.job.release()
    assert machine.job.end() == 0
    assert {gpu["number"]: gpu["state"] for gpu in machine.job.report["gpus"]}[1] == state
    assert f"GPU 1 {state}" in machine.job.err


def test_the_check_of_hardware_skips_a_partitioned_gpu(spawn, library):
    env = {"LD_LIBRARY_PATH": library, "NVML_MIG": "1", "PYTHON": sys.executable}
    job = spawn([ROOT / "scripts/check-gpu"], env=env)
    assert job.end() == 77
    assert "Skipped" in job.out and "MIG mode" in job.out


def test_each_assumption_of_the_simulation_has_an_experiment():
    marked = re.findall(
        r" (S\d*) \|$", (ROOT / "tests/harness/nccl-sim/README.md").read_text(), re.M
    )
    assert marked == [each.row for each in check_gpu.ASSUMPTIONS]


PTRACE_CONT, PTRACE_DETACH, PTRACE_SEIZE, PTRACE_O_TRACEEXIT = 7, 17, 0x4206, 0x40


def test_a_killed_rank_that_is_slow_to_die_is_no_leftover(launch):
    """A tracer holds it at its exit, as a driver does while it frees the memory."""
    job = launch("cli", "plain.holds_gil").wait_for("ready")
    pid, libc = job.rank_pid(1), ctypes.CDLL(None)
    if libc.ptrace(PTRACE_SEIZE, pid, 0, PTRACE_O_TRACEEXIT):
        pytest.skip("needs ptrace")
    job.signal(SIGTERM)
    try:
        while (status := os.waitpid(pid, 0)[1]) >> 16 == 0:  # a signal, to be passed on
            libc.ptrace(PTRACE_CONT, pid, 0, os.WSTOPSIG(status))
        time.sleep(2.5)  # the input: how long it takes to die
    finally:
        libc.ptrace(PTRACE_DETACH, pid, 0, 0)
    assert job.end(STOPPING) == 143
    assert job.report["ranks"][1]["end"] == "killed"
    assert (job.report["leftovers"], job.report["survivors"]) == ([], []), job
