"""No stop loses a save that torchrun keeps, or an error. `-m peer` runs torchrun's half."""

from signal import SIGINT, SIGTERM, SIGUSR1

import pytest

from harness import STOPPING, told
from harness.marks import TORCH, long, peer

# The workload, its ranks, the signal, and its JOB_HOW.
WAYS = [
    ("handler_on_rank_zero", 2, SIGTERM, ""),
    ("shards_to_rank_zero", 3, SIGTERM, ""),
    ("two_of_three_save_together", 3, SIGTERM, ""),
    ("gathers_in_finally", 2, SIGINT, ""),
    ("makes_a_group_for_the_save", 2, SIGTERM, ""),
    ("saves_in_an_exit_handler", 2, SIGTERM, ""),
    ("long_native_call", 1, SIGINT, ""),
    ("runs_stages", 1, SIGINT, ""),
    ("reads_a_child", 1, SIGTERM, ""),
    *(("uploads_in_its_clean_up", 1, SIGTERM, how) for how in ("", "detached")),
    *(("has_a_pool_of_trainers", 1, SIGTERM, how) for how in ("fork", "spawn")),
    pytest.param("has_a_pool_of_trainers", 1, SIGTERM, "executor", marks=pytest.mark.cold),
    *(
        ("ends_its_trainer_in_finally", 1, SIGTERM, how)
        for how in ("", "after a wait", "by its group")
    ),
    ("awaits_its_trainer_in_asyncio", 1, SIGTERM, ""),
    ("waits_for_a_detached_upload", 1, SIGTERM, ""),
    ("has_a_helper_that_catches_ctrl_c", 1, SIGINT, "daemon"),
    pytest.param("has_a_helper_that_catches_ctrl_c", 1, SIGINT, "executor", marks=pytest.mark.cold),
]


def stopped(launch, launcher, workload, nprocs=1, signum=SIGTERM, how="", flags=()):
    job = launch(launcher, f"savers.{workload}", nprocs, flags, env={"JOB_HOW": how})
    job.wait_for("ready", nprocs).signal(signum)
    job.end(STOPPING)
    return job


@pytest.mark.parametrize("launcher", ["cli", peer("torchrun")])
@pytest.mark.parametrize(("workload", "nprocs", "signum", "how"), WAYS)
def test_the_save_is_kept(launch, launcher, workload, nprocs, signum, how):
    job = launch(launcher, f"savers.{workload}", nprocs, env={"JOB_HOW": how})
    job.wait_for("ready", nprocs).signal(signum)
    job.wait_for("told", 1)
    if launcher == "cli":  # torchrun can leave a pool's worker for good
        assert job.end(STOPPING) == 128 + signum and "left behind" not in job.err, job
    assert told(job) == ["saved"], job


@pytest.mark.parametrize("launcher", ["cli", peer("torchrun")])
@pytest.mark.parametrize("how", ["fails", "succeeds"])
def test_the_upload_of_a_rank_that_has_exited_is_kept_in_a_failed_job(launch, launcher, how):
    job = launch(launcher, "savers.uploads_and_ends", env={"JOB_HOW": how})
    assert (job.end(), told(job)) == (1, ["saved"]), job


def test_a_trainer_whose_rank_has_died_gets_the_signal(launch):
    job = launch("cli", "savers.dies_above_its_trainer", 1).wait_for("ready", 1)
    assert (job.end(STOPPING), told(job)) == (137, ["saved"]), job


@pytest.mark.parametrize("launcher", ["start", peer("mp")])
def test_a_handler_for_sigint_saves_when_the_caller_is_terminated(launch, launcher):
    assert told(stopped(launch, launcher, "saves_at_sigint_alone")) == ["saved"]


def test_ctrl_c_spares_a_helper_that_does_not_catch_it(launch):
    assert told(stopped(launch, "cli", "needs_a_busy_helper_after_ctrl_c", 1, SIGINT)) == ["saved"]


def test_stages_go_on_after_sigterm_too(launch):
    assert told(stopped(launch, "cli", "runs_stages")) == ["saved"]


@pytest.mark.parametrize(
    "helper",
    [
        *("fork pool", "spawn pool", "forkserver pool", "executor", "manager", "daemon"),
        *("fork loader", long("forkserver loader"), long("dcp")),
    ],
)
def test_a_helper_is_spared_for_the_save_and_ends_with_its_rank(launch, helper):
    if helper == "dcp" and TORCH < (2, 7):
        pytest.skip("needs async_save in a process")
    job = stopped(launch, "cli", "needs_a_helper", how=helper)
    assert told(job) == ["saved"], job
    assert "ranks have ended" not in job.err and "left behind" not in job.err


@pytest.mark.parametrize("trap", [None, "1"])
@pytest.mark.parametrize(("seconds", "kept"), [("1", "whole"), ("100", "old")])
def test_a_copy_in_the_background_ends_whole_or_changes_nothing(launch, seconds, kept, trap):
    env = {"JOB_HOW": seconds, "JOB_TRAP": trap}
    flags = ["--shutdown-timeout=3"] * (kept == "old")
    job = launch("cli", "savers.copies_then_moves", 1, flags, env=env)
    assert job.end(STOPPING) == 0
    assert (job.folder / "ckpt").read_text() == kept


@pytest.mark.parametrize("signum", [SIGINT, SIGTERM])
@pytest.mark.parametrize(
    ("how", "text"),
    [("exit", "no checkpoint: disk full"), ("raise", "upload failed: Connection reset by peer")],
)
def test_an_error_of_the_scripts_own_after_the_stop_is_shown(launch, signum, how, text):
    assert text in stopped(launch, "cli", "has_an_error_of_its_own", 1, signum, how).err


def test_a_signal_that_was_made_a_stop_reaches_should_stop(launch):
    job = launch("cli", "plain.steps", flags=["--signals-to-handle=SIGTERM,SIGUSR1"])
    job.wait_for("ready").signal(SIGUSR1)
    assert (job.end(STOPPING), job.ranks("left")) == (128 + SIGUSR1, [0, 1]), job


@pytest.mark.skipif(TORCH < (2, 3), reason="needs async_save")
def test_a_deadlock_between_async_saves_thread_and_the_main_one_is_proven(launch):
    job = stopped(
        launch, "cli", "races_with_async_save", 2, SIGINT, flags=["--shutdown-timeout=200"]
    )
    assert (job.status, job.ranks("finally")) == (130, [0, 1]), job
    assert "since it waits for peers that cannot move either" in job.err
