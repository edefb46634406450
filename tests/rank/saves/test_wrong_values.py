"""What an abort of NCCL has spoiled reaches no file, and what it has not can be saved."""

import pytest

from harness import ENTRIES, STOPPING, hardware
from harness.faults import release
from harness.marks import TORCH, needs_backend

GUARDED = ["torch.save", "legacy", "safetensors", "dcp"]
ALL = [*GUARDED, "buffer", "pickle", "numpy.npy", "item", "tolist"]
NCCL2 = "nccl2" if (2, 14) <= TORCH < (2, 16) else "nccl"
LEGACY = "nccl-legacy" if TORCH == (2, 15) else "nccl"


def cases(*hows):
    """Each on the simulation. scripts/check-gpu has time for the first."""
    simulated = (pytest.param("sim", each, marks=pytest.mark.sim) for each in hows)
    real = pytest.param("gpu", hows[0], marks=pytest.mark.gpu)
    return pytest.mark.parametrize(("nccl", "how"), [*simulated, real], indirect=["nccl"])


@pytest.fixture
def nccl(request):
    if getattr(request, "param", "sim") == "gpu":
        return request.getfixturevalue("gpu")
    return {**hardware.SIMULATED, **request.getfixturevalue("sim")}


@pytest.fixture
def run(launch, nccl):
    def until_the_end(workload, how="", status=1):
        env = {**nccl, "JOB_HOW": how, "NCCL_SPAWN_SHUTDOWN_TIMEOUT": "150"}
        job = launch("cli", f"wrong_values.{workload}", env=env)
        release(job.wait_for("ready"))
        assert job.end(STOPPING) == status, job
        return job

    return until_the_end


def assert_refused(job, tried, writers):
    assert sorted(each["writer"] for each in tried if each["kept"]) == sorted(writers), job
    assert all("NCCL was aborted" in str(each["error"]) for each in tried), job


@cases("on a thread", "on the main thread")
def test_no_writer_gets_a_spoiled_tensor(run, how):
    job = run("saves_after_the_abort", how)
    assert_refused(job, job.events("tried"), [*ALL, "open, torch.save", "open, pickle", "unclosed"])
    assert job.ranks("finally") == [1], job


@cases("on threads")
def test_nor_does_one_that_was_blocked_before_the_abort(run, how):
    job = run("saves_behind_the_stuck_work", how)
    assert_refused(job, job.events("tried"), ALL)


@cases("torch.save", "legacy", "safetensors", "dcp", "buffer")
def test_a_rank_whose_save_is_behind_stuck_work_is_freed_and_keeps_the_old_file(run, how):
    job = run("saves_behind_the_stuck_work", how)
    assert ([event["kept"] for event in job.events("tried")], job.ranks("finally")) == ([True], [1])


@pytest.mark.sim
def test_a_read_in_a_clean_up_that_the_stop_waits_for_gives_no_value(run):
    job = run("reads_in_the_clean_up_of_an_echo", status=3)
    assert [event["kept"] for event in job.events("tried")] == [True], job


@cases("pinned", "copy", "slice")
def test_a_snapshot_is_saved_unless_it_was_taken_behind_the_stuck_work(run, how):
    job = run("keeps_snapshots", how)
    assert_refused(job, job.events("tried")[:5], [*GUARDED, "numpy.npy"])
    assert [(e["kept"], e["error"]) for e in job.events("tried")[5:]] == [(False, None)] * 4, job
    assert [event["value"] for event in job.events("loaded")] == [5], job


@cases("group", "backend", "all groups")
def test_the_scripts_own_abort_gives_its_neighbour_no_wrong_value(launch, nccl, how):
    job = launch("cli", "wrong_values.aborts_by_itself", 3, env={**nccl, "JOB_HOW": how})
    assert job.end() == 1, job
    assert (job.events("saved"), job.report["cause"]["rank"]) == ([], 1), job


@pytest.mark.sim
@pytest.mark.parametrize("how", ["network error", "timeout"])
def test_nor_does_an_abort_that_torch_makes(launch, nccl, how):
    needs_backend("nccl2")
    if how == "timeout" and TORCH < (2, 15):
        pytest.skip("this nccl2 gives no warning of that abort")
    env = {**nccl, "JOB_HOW": how, "JOB_BACKEND": NCCL2, "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
    job = launch("cli", "wrong_values.is_aborted_by_torch", 3, env=env)
    assert job.end() != 0, job
    assert (job.events("saved"), job.ranks("finally")) == ([], [0, 1, 2][how != "timeout" :]), job
    assert how == "timeout" or job.report["cause"]["rank"] == 0, job


@pytest.mark.sim
@pytest.mark.parametrize(
    ("entry", "backend", "how"),
    [("cli", LEGACY, "torch.save"), ("start", NCCL2, "pickle"), ("wrap", "nccl", "torch.save")],
)
def test_a_groups_timeout_leaves_the_old_files(launch, nccl, entry, backend, how):
    """With a 1, which torchrun and many scripts set, torch ends the waits before it crashes."""
    env = {**nccl, "JOB_HOW": how, "JOB_BACKEND": backend}
    env["NCCL_ASYNC_ERROR_HANDLING"] = "1" if entry == "start" else None
    env["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"
    job = launch(entry, "wrong_values.saves_until_a_timeout", 3, env=env)
    assert job.end() != 0, job
    assert [each.read_bytes() for each in job.folder.glob("last?")] == [b"old"] * 3, job


@pytest.mark.sim
@pytest.mark.parametrize("entry", ENTRIES)
def test_a_network_error_leaves_the_survivors_their_finally(launch, nccl, entry):
    env = {**nccl, "JOB_HOW": "network error", "JOB_BACKEND": "nccl"}
    job = launch(entry, "wrong_values.is_aborted_by_torch", 3, env=env)
    assert job.end() != 0, job
    assert (job.events("saved"), job.ranks("finally")) == ([], [1, 2]), job


@pytest.mark.sim
@pytest.mark.parametrize("workload", ["aborts_and_recovers", "aborts_an_idle_group"])
def test_a_script_can_go_on_after_its_own_abort(launch, nccl, workload):
    job = launch("cli", f"wrong_values.{workload}", env={**nccl, "JOB_HOW": "group"})
    assert job.end() == 0, job
    assert [event["value"] for event in job.events("read")] == [2, 2], job


@pytest.mark.sim
@pytest.mark.parametrize("how", ["used", "never used"])
def test_its_abort_of_an_idle_group_leaves_the_work_of_other_groups_alone(launch, nccl, how):
    workload = "wrong_values.aborts_an_idle_group_beside_slow_work"
    job = launch("cli", workload, env={**nccl, "JOB_HOW": how})
    assert job.end() == 0, job
    assert [event["value"] for event in job.events("read")] == [2, 2], job


@cases("stuck")
def test_no_context_is_made_on_another_gpu(launch, nccl, how):
    """It can fail only with two GPUs. nccl2 is the backend that sets no device itself."""
    env = {**nccl, "JOB_HOW": how, "JOB_BACKEND": NCCL2}
    env |= {"NCCL_SIM_DEVICES": "2", "NCCL_SIM_REMOTE_ERROR": "0"}
    job = launch("cli", "wrong_values.tells_its_contexts", env=env)
    release(job.wait_for("ready"))
    assert job.end(STOPPING) == 1, job
    assert [each["after"] == each["before"] for each in job.events("contexts")] == [True] * 2, job
