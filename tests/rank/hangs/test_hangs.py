"""Timeouts, and the picture of where each rank is."""

import re
from signal import SIGRTMAX, SIGTERM, SIGURG

import pytest

from harness import ENTRIES, STOPPING


def show(job, pid=None):
    """Ask the running job for its picture."""
    before = len(job.err)
    job.signal(SIGURG, pid)
    job.until(lambda: job.err[before:].endswith("\n"), "the picture")
    return job.err[before:]


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_timeout_shows_the_stacks_and_stops_the_job(launch, entry):
    job = launch(entry, "plain.holds_gil", 3, env={"NCCL_SPAWN_TIMEOUT": "4"})
    assert job.end() == (124 if entry == "cli" else 1)
    assert [event["kind"] for event in job.events("error")] == ["TimeoutError"] * (entry == "start")
    picture = job.err.partition("nccl_spawn: waiting")[0]
    assert picture.startswith("nccl_spawn: the timeout of 4 s has passed\n")
    assert re.search(r"rank 1 \(no answer.*GIL.*in block_in_native_code", picture, re.S)
    assert picture.count("in waits_bare") == 2 - ("ranks 0 and 2:" in picture)
    assert job.ranks("finally") == [0, 2]
    assert job.report["cause"]["kind"] == "timeout"


def test_the_finding_names_the_collective_and_the_absent_rank(launch, backend):
    job = launch("cli", "ddp.skips_a_collective", 3, env=backend).wait_for("ready", 3)
    verb = "wait in" if backend["JOB_BACKEND"] == "gloo" else "have queued"
    finding = rf"running\n  ranks 0 and 2 {verb} all_reduce, collective 42( at ddp.py:\d+)?; "
    finding += r"rank 1 never entered it and is at ddp.py:\d+\n"
    job.until(
        lambda: re.search(finding, picture := show(job)) and "ranks 0 and 2:" in picture, "it", 30
    )


def test_sends_and_receives_make_no_false_finding(cli):
    job = cli(
        """
        import ddp, events, torch, torch.distributed as dist
        ddp.init()
        if events.rank < 2:
            (dist.recv if events.rank else dist.send)(torch.ones(1), 1 - events.rank)
        events.emit("ready")
        events.idle()
        """,
        "--nproc=3",
    ).wait_for("ready", 3)
    assert "never entered" not in show(job)


def test_under_torchs_detailed_debugging_the_stacks_still_tell(launch):
    env = {"TORCH_DISTRIBUTED_DEBUG": "DETAIL"}
    job = launch("cli", "ddp.skips_a_collective", 2, env=env).wait_for("ready")
    job.until(lambda: "in all_reduce" in show(job), "the waiting rank's stack", 30)
    assert "rank 0 never entered" not in job.err


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("target", ["launcher", "rank"])
def test_asking_for_the_picture_does_not_stop_the_job(launch, entry, target):
    job = launch(entry, "plain.waits").wait_for("ready")
    assert "in waits" in show(job, job.rank_pid(1) if target == "rank" else None)
    job.release()
    assert job.end(STOPPING) == 0
    assert not job.events("caught")


def test_a_deadlock_is_not_headed_as_running_and_equal_ranks_are_drawn_once(launch):
    job = launch("cli", "hangs.different_operations", 12)
    job.wait_for_output("NCCL_SPAWN_HANG_TIMEOUT")
    picture = show(job)
    assert picture.startswith("nccl_spawn: deadlock: rank 0 is in all_reduce"), job
    assert "  ranks 1-11:\n" in picture
    assert re.search(
        r"\[\d frames of torch, ending in broadcast at distributed_c10d.py:\d+\]", picture
    )
    assert len(picture.splitlines()) < 24


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_an_awaited_rank_is_shown_with_its_threads_and_its_loaders_workers(launch, method):
    job = launch("cli", "hangs.waits_for_its_loader", env={"JOB_HOW": method}).wait_for("ready")
    job.until(lambda: "2 times its data loader's worker:" in show(job), "both workers", 30)
    assert re.search(r"its thread 'prefetch':\n.*in prefetch\n.*# in the thread", job.err)
    assert "# in the worker" in job.err
    job.release()
    assert job.end() == 0, job


@pytest.mark.parametrize("asked", [0, 1])
def test_the_picture_has_the_ranks_of_every_node_and_those_that_have_ended(node, asked):
    jobs = [node(n, "static", "hangs.finishes_or_waits", nodes=3) for n in range(3)]
    jobs[0].wait_for("returned", 1).wait_for("ready", 3)
    whole = r"rank 1 waits in all_reduce, collective 1 of group 1; rank 2 never entered it .*\n"
    whole += r"  rank 0: finished.*\n  rank 1:\n(?s:.*)  rank 2:\n(?s:.*)# the slow one"
    jobs[asked].until(lambda: re.search(whole, show(jobs[asked])), "the whole job", 30)
    assert jobs[2].err == ""
    jobs[0].release()
    assert [job.end() for job in jobs] == [0, 0, 0]


@pytest.mark.waits
def test_a_timeout_shows_the_ranks_of_every_node(node):
    jobs = [node(n, "static", "plain.waits", flags=["--timeout=20"] * n) for n in range(2)]
    assert [job.end() for job in jobs] == [124, 124]
    assert re.search(r"has passed\n  (ranks 0 and 1|rank 0):", jobs[1].err), jobs[1]


def test_a_flood_of_requests_does_not_hold_up_a_stop(launch):
    job = launch("cli", "plain.holds_gil").wait_for("ready")
    requests = iter(range(200))
    job.until(lambda: job.signal(SIGURG) or next(requests, None) is None, "200 requests")
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143


def test_asking_does_not_kill_a_rank_whose_interpreter_has_exited(cli):
    job = cli(
        """
        import ctypes, events
        events.hang_at_exit()
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        libc["__cxa_atexit"](libc.system, ctypes.c_void_p(libc.strdup(b"echo exiting")), None)
        """,
        "--nproc=1",
        "--shutdown-timeout=5",
        "--report=report.json",
    ).wait_for_output("exiting")
    job.send(SIGRTMAX - 2, job.matching("nccl_spawn rank"))  # our request, already on its way
    assert job.end() == 0, job
    assert [rank["end"] for rank in job.report["ranks"]] == ["killed"]
