"""What an abort of NCCL does to the other ranks, and the quirks that only the simulation can show.

test_gpu.py has the cases that one real GPU can run too.
"""

import re
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP

import pytest

from harness import CLI, SHORT_GRACE, STOPPING, checkpoints
from harness.faults import ctrl_c, kill_launcher, release
from harness.marks import TORCH, needs_backend

pytestmark = pytest.mark.sim


@pytest.fixture
def ring(sim):
    return {"JOB_BACKEND": "nccl", "NCCL_SIM_ABORT_FEEDS_NEXT": "1", **sim}


def assert_rank_two_is_spoiled(job):
    assert not job.events("saved"), job
    assert [event["aborted"] for event in job.events("asked")] == [True], job


@pytest.mark.parametrize("when", ["outstanding", "just in time", "later", "with the GIL"])
def test_the_next_rank_in_the_ring_saves_no_wrong_value(launch, ring, when):
    env = {**ring, "JOB_HOW": f"fails, {when}", "NCCL_SPAWN_SHUTDOWN_TIMEOUT": "15"}
    job = launch("cli", "own_saves.neighbours", 3, env=env).wait_for("ready", 3)
    release(job)
    assert job.end(STOPPING) == 3
    assert_rank_two_is_spoiled(job)
    assert job.ranks("finally") == [1, 2], job
    assert [rank["aborted"] for rank in job.report["ranks"]] == [False, True, True]


@pytest.mark.parametrize("how", ["raises", "shuts down"])
def test_a_ranks_own_abort_marks_the_job_too(launch, ring, how):
    env = {**ring, "JOB_HOW": how, "NCCL_SPAWN_SHUTDOWN_TIMEOUT": "8"}
    job = launch("cli", "own_saves.neighbours", 3, env=env).wait_for("ready", 3)
    release(job)
    assert job.end(STOPPING) != 0
    assert_rank_two_is_spoiled(job)
    assert job.report["cause"]["rank"] == 1, job
    assert "rank 2: aborted NCCL group 0 (the default), since rank 1 is ending its" in job.err


@pytest.mark.parametrize("how", ["cleans up", "has a handler"])
def test_a_collective_is_not_aborted_while_a_peer_is_on_its_way_there(launch, ring, how):
    env = {**ring, "JOB_HOW": how, "JOB_WRITE_TAKES": "12"}  # over a third of the grace
    job = launch("cli", "own_saves.late_to_the_call", env=env)
    ctrl_c(job.wait_for("ready").wait_for("blocked", 1))
    release(job)
    assert job.end(STOPPING) == 130
    assert [(each["total"], each["aborted"]) for each in job.events("saved")] == [(2, False)] * 2


def test_nor_is_one_of_an_exit_handler_while_a_peer_is_in_its_own(launch, ring):
    job = launch("cli", "own_saves.saves_at_exit", env=ring).wait_for("ready")
    ctrl_c(job)
    assert job.end(STOPPING) == 130
    assert [(each["total"], each["aborted"]) for each in job.events("saved")] == [(2, False)] * 2


def test_orphans_warn_each_other(launch, ring):
    job = launch("cli", "own_saves.neighbours", 3, env={**ring, "JOB_HOW": "orphans, just in time"})
    release(job.wait_for("ready", 3))
    kill_launcher(job)
    job.end(STOPPING)
    assert_rank_two_is_spoiled(job)


@pytest.mark.parametrize("how", ["fails, just in time", "raises", "orphans, just in time"])
def test_the_mark_reaches_other_nodes(node, ring, how):
    env = {**ring, "JOB_HOW": how, "NCCL_SPAWN_SHUTDOWN_TIMEOUT": "8"}
    jobs = [node(n, "static", "own_saves.neighbours", nprocs=2 - n, env=env) for n in (0, 1)]
    release(jobs[0].wait_for("ready", 3))
    if "orphans" in how:
        jobs[0].signal(SIGKILL)
    assert all(job.end(STOPPING) for job in jobs)
    assert_rank_two_is_spoiled(jobs[1])


def test_a_rank_that_holds_the_gil_is_waited_for_and_keeps_its_save(launch, ring):
    job = launch(
        "cli", "own_saves.holds_the_gil_with_good_tensors", 3, env={**ring, "JOB_HOW": "fails"}
    )
    release(job.wait_for("ready", 3))
    assert job.end(STOPPING) == 3
    assert [(event["rank"], event["value"]) for event in job.events("saved")] == [(2, 3)], job


def test_a_save_that_begins_after_the_abort_is_refused(launch, ring):
    job = launch("cli", "saves.saves_again_in_finally", env=ring)
    ctrl_c(job.wait_for("ready").wait_for("writing"))
    assert job.end(STOPPING) == 130
    checkpoints.assert_complete(job)
    assert checkpoints.load(job.folder / "last") is None


@pytest.mark.parametrize("how", ["", "staged on a thread"])
def test_a_save_through_a_process_is_refused_too(launch, ring, how):
    job = launch(
        "cli", "saves.saves_through_a_process", env={**ring, "JOB_HOW": how, **SHORT_GRACE}
    )
    ctrl_c(job.wait_for("ready"))
    assert job.end(STOPPING) == 130
    checkpoints.assert_complete(job)
    assert checkpoints.load(job.folder / "last") is None


@pytest.mark.parametrize(("how", "stop"), [("destroys", ctrl_c), ("loses its peer", release)])
def test_an_except_clause_does_not_go_on_to_save_after_an_abort(launch, ring, how, stop):
    job = launch("cli", "own_saves.saves_in_except", env={**ring, "JOB_HOW": how})
    stop(job.wait_for("ready"))
    assert job.end(STOPPING) != 0
    assert 0 not in job.ranks("saved"), job
    assert job.ranks("finally") == [0, 1], job


def test_an_abort_waits_for_a_rank_whose_clean_up_gets_on(launch, ring):
    job = launch("cli", "own_saves.saves_a_snapshot", 3, env=ring)
    ctrl_c(job.wait_for("ready", 3))
    assert job.end(STOPPING) == 130
    assert 0 in job.ranks("saved"), job


def test_a_subgroup_that_is_destroyed_as_the_stop_begins_can_be_aborted(launch, ring):
    job = launch("cli", "own_saves.destroys_a_stuck_subgroup", env=ring).wait_for("ready")
    job.signal(SIGSTOP)  # so that the rank knows of the stop before its supervisor does
    release(job)
    job.wait_for("destroying", 1).signal(SIGCONT)
    assert job.end(STOPPING) == 143
    assert job.ranks("finally") == [0, 1], job


def test_a_job_that_recovers_from_its_own_abort_succeeds_and_saves(launch, ring):
    job = launch("cli", "saves.recovers", env=ring)
    assert job.end() == 0, job
    checkpoints.assert_complete(job)
    assert re.findall(r"rank (\d): aborted .* wrong values", job.err) == ["1"]


def test_a_job_whose_shutdown_had_to_abort_has_failed(launch, ring):
    env = {**ring, "NCCL_SPAWN_SHUTDOWN_TIMEOUT": "6"}
    job = launch("cli", "nccl.shuts_down_with_stuck_work", env=env).wait_for("ready")
    assert job.end(STOPPING) == 1
    assert job.ranks("returned") == [0, 1], job
    assert "ended with an unfinished NCCL collective" in job.err


def test_an_abort_that_never_returns_does_not_hold_up_finally(launch, ring):
    env = {**ring, "JOB_HOW": "held by native code"}
    job = launch("cli", "nccl.stuck_in_a_graph", env=env).wait_for("ready")
    ctrl_c(job)
    assert job.end(STOPPING) == 130
    assert (job.ranks("finally"), job.events("read")) == ([0, 1], []), job


@pytest.mark.parametrize("how", ["replays alone", "is slow"])
def test_a_graphs_collective_is_aborted_only_if_the_peer_never_replayed_it(launch, ring, how):
    env = {**ring, "JOB_HOW": how}
    job = launch("cli", "nccl.replays_in_a_stop", 2, ["--shutdown-timeout=200"], env=env)
    ctrl_c(job.wait_for("ready"))
    assert job.end(STOPPING) == 130
    assert job.ranks("finally") == [0, 1], job
    assert (job.ranks("read"), "aborted" in job.err) == (
        ([0, 1], False) if how == "is slow" else ([], True)
    ), job


def test_a_slow_abort_is_given_its_time(launch, ring):
    env = {**ring, "NCCL_SIM_ABORT_KERNEL_MS": "200"}
    job = launch("cli", "nccl.stuck_behind_many", env=env).wait_for("ready")
    ctrl_c(job)
    assert job.end(STOPPING) == 130
    assert (job.ranks("finally"), job.events("read")) == ([0, 1], []), job


AS_VERSION = """
    import importlib.util, runpy, sys
    path = importlib.util.find_spec("torch").submodule_search_locations[0] + "/version.py"
    version = sys.modules["torch.version"] = type(sys)("torch.version")
    vars(version).update(runpy.run_path(path), __version__="2.5.1")
    import events, nccl, torch
    torch.version = version
    nccl.stages_save_together(events.rank)
"""


@pytest.mark.cold
def test_counts_that_batched_sends_have_raised_strand_nobody(spawn, write, ring):
    if TORCH >= (2, 15):
        pytest.skip("only the older backend can pose as torch 2.5's")
    job = spawn([*CLI, "--nproc-per-node=3", write(AS_VERSION)], env=ring).wait_for("ready", 3)
    job.signal_group(SIGINT)
    assert job.end(STOPPING) == 130
    assert [event["value"] for event in job.events("read")] == [3] * 3, job


@pytest.mark.parametrize("name", ["nccl", "nccl-lazy"])
def test_a_rank_stays_for_a_peer_that_may_still_reach_its_memory(launch, sim, name):
    needs_backend(name)
    job = launch("cli", "nccl.leaves_before_its_peer", env={"JOB_BACKEND": name, **sim})
    ctrl_c(job.wait_for("ready"))
    assert job.end(STOPPING) == 130
    assert [event["peer_is_there"] for event in job.events("looked")] == [True], job
