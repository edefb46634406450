"""Teardown that neither hangs nor cuts work short, and destroy followed by init."""

import re
import sys
from contextlib import suppress

import pytest

from harness import CLI, ENTRIES, STOPPING, free_port
from harness.marks import peer, rounds

both = pytest.mark.parametrize("entry", ENTRIES)
SHORT_GRACE = {"NCCL_SPAWN_SHUTDOWN_TIMEOUT": "2"}


@pytest.fixture
def nccl(sim):
    return {"JOB_BACKEND": "nccl", "NCCL_SIM_TRACE": "1", **sim}


def assert_hangs(job):
    job.wait_for("ready")
    with pytest.raises(TimeoutError):
        job.end(8)


@pytest.mark.sim
@pytest.mark.peer
@pytest.mark.cold
def test_control_destroy_on_rank_zero_hangs_under_torch(launch, nccl):
    env = {**nccl, "NCCL_SIM_WAIT_FOR_DESTROY": "1"}
    assert_hangs(job := launch("torchrun", "ddp.destroys_on_rank_zero", env=env))
    assert job.ranks("returned") == [1]


@pytest.mark.sim
@pytest.mark.parametrize(("entry", "destroys"), [peer("torchrun", 0), ("cli", 2)])
def test_only_torchs_launcher_leaves_a_missing_destroy_undone(launch, nccl, entry, destroys):
    job = launch(entry, "ddp.never_destroys", env=nccl)
    job.end()
    assert job.err.count(": destroy") == destroys, job


@both
@pytest.mark.parametrize("workload", ["ddp.destroys_on_rank_zero", "ddp.never_destroys"])
def test_each_ranks_own_teardown_completes_the_destroy(launch, backend, entry, workload):
    job = launch(entry, workload, env={**backend, "NCCL_SIM_WAIT_FOR_DESTROY": "1"})
    assert job.wait_for("ready").end(STOPPING) == 0
    assert job.ranks("returned") == [0, 1]
    assert job.err == ""


@pytest.mark.peer
def test_control_a_reference_keeps_a_gloo_group_alive_under_torch(launch):
    job = launch("torchrun", "ddp.uses_a_destroyed_group")
    job.end()
    assert [event["total"] for event in job.events("reduced")] == [2, 2]


@pytest.mark.parametrize("entry", ["cli", "torchrun"])
def test_shutdown_ends_communicators_that_are_still_referred_to(launch, backend, entry):
    job = launch(entry, "ddp.shuts_down", env={**backend, "NCCL_SIM_TRACE": "1"})
    assert job.end() == 0, job
    assert [event["initialised"] for event in job.events("shut")] == [False, False]
    if backend["JOB_BACKEND"] == "gloo":
        assert job.ranks("closed") == [0, 0, 1, 1]
    else:
        assert job.err.count(": freed") == 4
        assert job.ranks("threads ended") == [0, 1], job


def test_shutdown_returns_although_a_collective_is_stuck(launch, backend):
    job = launch("torchrun", "ddp.shuts_down_with_stuck_work", env={**backend, **SHORT_GRACE})
    assert job.end() == 0, job
    assert job.ranks("shut") == [1]


@pytest.mark.peer
@pytest.mark.waits
def test_control_reinitialising_fails_under_torch(launch, backend):
    job = launch("mp", "ddp.reinitialises", env={**backend, "JOB_INIT": "env theirs"})
    job.wait_for("first round", 1)
    with suppress(TimeoutError):
        job.end(45)
    assert job.ranks("rounds") != [0, 1]
    for error in job.events("error"):  # else it hangs
        # A rank that has connected by a stale key may fail only in its first collective.
        assert re.search("in init_process_group|Dist|gloo/transport", error["text"]), job


@pytest.mark.parametrize(
    ("entry", "how"),
    [
        ("cli", "env ours"),
        ("cli", "tcp ours"),
        ("cli", "tcp theirs"),
        ("start", "env theirs"),
        ("cli", "env ours resize"),
    ],
)
@rounds(24, 200)
def test_many_rounds_of_destroy_and_init(launch, backend, entry, how, rounds):
    nprocs = 3 if "resize" in how else 2
    job = launch(
        entry, "ddp.reinitialises", nprocs, env={**backend, "JOB_INIT": how, "JOB_ROUNDS": rounds}
    )
    assert job.end() == 0, job
    assert len(job.ranks("rounds")) == nprocs


def test_a_peer_from_another_launcher_can_join_the_first_group(spawn, write):
    script = write(f"""
        import ddp, sys
        ddp.init(init_method="tcp://127.0.0.1:{free_port()}", rank=int(sys.argv[1]), world_size=2)
    """)
    jobs = spawn([*CLI, script, 0]), spawn([sys.executable, script, 1])
    assert [job.end() for job in jobs] == [0, 0], jobs


@pytest.mark.peer
@pytest.mark.cold
def test_control_a_third_party_backend_hangs_at_exit_under_torch(launch):
    assert_hangs(job := launch("torchrun", "third_party.trains"))
    assert not job.events("shut down")


@both
def test_a_third_party_backend_is_shut_down(launch, entry):
    job = launch(entry, "third_party.trains").wait_for("ready")
    assert job.end(STOPPING) == 0
    assert job.ranks("shut down") == [0, 1]
    assert [rank["end"] for rank in job.report["ranks"]] == ["finished", "finished"]


@both
def test_a_destructor_that_never_returns_is_a_success_with_a_warning(launch, entry):
    job = launch(entry, "plain.hangs_at_exit", env=SHORT_GRACE)
    assert job.end(STOPPING) == 0
    assert "warning: ranks 0 and 1 finished, then hung at exit" in job.err


def test_a_rank_killed_inside_its_own_destroy_is_a_failure(cli):
    job = cli(
        """
        import ddp, events, torch.distributed as dist
        ddp.init()
        class Slow(dict):
            def clear(self):
                events.block_in_native_code()
        dist.distributed_c10d._pg_names = Slow(dist.distributed_c10d._pg_names)
        dist.destroy_process_group()
        """,
        "--shutdown-timeout=1",
    )
    assert job.wait_for("ready").end(STOPPING) == 137
    assert "hung in destroy_process_group" in job.err


@pytest.mark.sim
@both
@pytest.mark.parametrize("peer_is_in_destroy", "01")
def test_exit_with_an_unmatched_collective_fails_and_names_the_rank(
    launch, nccl, entry, peer_is_in_destroy
):
    env = {**nccl, "NCCL_SIM_WAIT_FOR_DESTROY": peer_is_in_destroy}
    job = launch(entry, "ddp.unmatched_at_exit", env=env).wait_for("ready")
    assert job.end(STOPPING) == 1
    named = re.findall(r"rank (\d) \S+ \S+ ended with an unfinished NCCL collective", job.err)
    assert named == ["1"]
    assert (job.report["cause"]["kind"], job.report["cause"]["rank"]) == ("failure", 1)
    assert [rank["end"] for rank in job.report["ranks"]] == ["finished", "hung"]
    assert all("unfinished NCCL" in error["text"] for error in job.events("error"))


@pytest.mark.sim
def test_a_script_that_is_aborted_in_its_destroy_has_not_finished(launch, nccl):
    job = launch("cli", "ddp.unmatched_at_destroy", env=nccl).wait_for("ready")
    assert job.end(STOPPING) == 1
    assert job.ranks("returned") == [0]
    assert job.report["ranks"][1]["end"] == "hung"


def test_honest_work_is_never_cut(launch, backend):
    env = {**backend, **SHORT_GRACE, "NCCL_SIM_WAIT_FOR_DESTROY": "1"}
    for entry in ENTRIES:
        kinds = ["after its peers", "after its destroy", "thread", "atexit"]
        jobs = {
            how: launch(entry, "ddp.does_honest_work", env={**env, "JOB_WORK": how})
            for how in kinds
        }
        for how, job in jobs.items():
            assert job.end() == 0, job
            assert job.ranks("worked") == ([0, 1] if how == "thread" else [0]), job
        assert [event["total"] for event in jobs["atexit"].events("reduced")] == [2, 2]


def test_the_store_outlives_rank_zeros_script(cli):
    job = cli("""
        import ddp, events, time, torch.distributed as dist
        ddp.init()
        if events.rank == 1:
            time.sleep(3)  # ample for rank 0 to exit, were it free to
            dist.distributed_c10d._get_default_store().add("still there", 1)
    """)
    assert job.end() == 0, job


def test_a_peer_that_waits_for_a_rank_that_has_returned_fails_instead_of_hanging(cli):
    job = cli("""
        import ddp, events, torch.distributed as dist
        ddp.init()
        held = dist.group.WORLD
        events.emit("ready")
        if events.rank == 1:
            ddp.total()
    """)
    assert job.wait_for("ready").end(STOPPING) == 1


@pytest.mark.long
@pytest.mark.cold
def test_a_gloo_thread_that_is_slow_to_drop_its_tensor_does_not_crash_the_exit(cli):
    """It needs the GIL for that. Here it runs only when the CPU has nothing else to do."""
    job = cli(
        """
        import os, pathlib, torch, torch.distributed as dist
        dist.init_process_group("gloo")
        kept = dist.group.WORLD  # as by DDP
        cpu = sorted(os.sched_getaffinity(0))[-dist.get_rank()]
        for task in pathlib.Path("/proc/self/task").iterdir():
            os.sched_setaffinity(int(task.name), [cpu])
            if (task / "comm").read_text() == "pt_gloo_runloop\\n":
                os.sched_setscheduler(int(task.name), os.SCHED_IDLE, os.sched_param(0))
        dist.all_reduce(torch.ones(1))
    """,
        "--shutdown-timeout=500",
    )
    assert job.end(600) == 0, job
