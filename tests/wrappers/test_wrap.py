"""--wrap: one command that starts its own ranks."""

import sys
from signal import SIGTERM

import pytest

from harness import CLI, MAIN, STOPPING, TORCHRUN, command, free_port, workload_file
from harness.faults import ctrl_c, sigterm, sigterm_ranks_first
from harness.marks import long, needs, peer

FRESH_STORE = {"TORCH_DISABLE_SHARE_RDZV_TCP_STORE": "1"}  # else half of its restarts hang


@pytest.fixture
def wrap(spawn):
    def start(argv, flags=(), is_wrapped=True, **env):
        ours = [*CLI, "--report=report.json", *flags, "--wrap"] * is_wrapped
        return spawn([*ours, *argv], env={"JOB_ALL_WARM": "1", **env})

    return start


def launcher(name, workload, flags=()):
    if name == "torchrun":
        return command(name, workload, flags=[f"--master-port={free_port()}", *flags])
    return command("mp", workload, options={"start_method": name})


def assert_told_and_freed(job):
    job.wait_for_output("deadlock: ranks 0 and 1")
    ctrl_c(job)
    assert job.end(STOPPING) == 130, job
    assert job.ranks("finally") == [0, 1], job


@pytest.mark.parametrize("name", ["torchrun", "spawn", "fork", long("forkserver")])
def test_a_deadlock_is_told_and_ctrl_c_frees_it(wrap, name):
    assert_told_and_freed(wrap(launcher(name, "ddp.deadlocks")))


@pytest.mark.clients
@pytest.mark.cold
def test_so_it_is_under_accelerate(wrap):
    needs("accelerate")
    # For CPUs it would need MPI. With this it starts the ranks, and the workload takes Gloo.
    flags = ["--multi_gpu", "--num_processes=2", f"--main_process_port={free_port()}"]
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", *flags]
    assert_told_and_freed(wrap([*accelerate, MAIN, "ddp.deadlocks"]))


@pytest.mark.clients
@pytest.mark.cold
def test_so_it_is_where_lightning_launches_itself(wrap):
    needs("lightning")
    job = wrap([sys.executable, workload_file("self_launching"), "ddp.deadlocks"])
    ctrl_c(job.wait_for_output("deadlock: ranks 0 and 1"))
    assert job.end(STOPPING) == 130, job
    assert 0 in job.ranks("finally")  # which then kills the other


def test_the_command_gets_no_rank_variables_and_its_status_is_the_jobs(wrap):
    line = 'echo "$RANK$WORLD_SIZE$MASTER_PORT$OMP_NUM_THREADS$PET_NNODES"; exit 7'
    job = wrap(["sh", "-c", line], PET_NNODES="3", OMP_NUM_THREADS=None)
    assert (job.end(), job.out) == (7, "3\n")
    assert job.err == "nccl_spawn: the command ended with exit code 7\n"
    assert (job.report["exit_status"], job.report["cause"]["kind"]) == (7, "command")


@pytest.mark.parametrize("name", ["torchrun", "spawn", "fork"])
def test_the_failed_rank_is_named_last(wrap, name):
    job = wrap(launcher(name, "ddp.raises")).wait_for("ready")
    job.release()
    assert job.end(STOPPING) == 1
    assert job.err.endswith("ValueError: boom\n") and job.report["cause"]["rank"] == 1, job
    assert "boom" in job.report["ranks"][1]["traceback"]


def test_ranks_are_found_again_after_a_restart(wrap):
    argv = launcher("torchrun", "wrapped.fails_at_first", ["--max-restarts=1", "--standalone"])
    job = wrap(argv, ["--hang-timeout=200"], JOB_HOW="then deadlocks", **FRESH_STORE)
    assert job.end() == 124
    assert "stopped at a hang: ranks 0 and 1" in job.err


def test_they_find_the_file_that_a_killed_save_had_kept(wrap):
    flags = ["--max-restarts=1", "--standalone"]
    job = wrap(launcher("torchrun", "wrapped.is_killed_in_its_save", flags), **FRESH_STORE)
    assert job.end() == 0
    assert [each["text"] for each in job.events("loaded")] == ["old", "old"], job
    assert job.report["cause"]["kind"] == "success"


@pytest.mark.parametrize("is_wrapped", [True, peer(False)])
@pytest.mark.parametrize(
    ("name", "workload", "stop"),
    [
        ("torchrun", "counts_signals", sigterm),
        ("torchrun", "counts_signals", ctrl_c),
        ("spawn", "counts_signals", sigterm),
        ("spawn", "counts_signals", ctrl_c),
        ("spawn", "saves_on_ctrl_c", sigterm),  # which its ranks get as SIGINT
    ],
)
def test_no_save_is_lost_that_the_launcher_keeps_alone(wrap, name, workload, stop, is_wrapped):
    job = wrap(launcher(name, f"wrapped.{workload}"), is_wrapped=is_wrapped).wait_for("ready")
    stop(job)
    job.end(STOPPING)
    assert job.ranks("saved") == [0, 1], job
    if name == "torchrun":
        assert [each["signals"] for each in job.events("saved")] == [1, 1], job


@pytest.mark.long
@pytest.mark.waits
@pytest.mark.parametrize("name", ["spawn", "fork"])
def test_nor_one_that_outlasts_our_default_grace(wrap, name):
    job = wrap(launcher(name, "wrapped.counts_signals"), JOB_WRITE_TAKES="33").wait_for("ready")
    (sigterm if name == "spawn" else ctrl_c)(job)
    job.end()
    assert job.ranks("saved") == [0, 1], job
    assert "up to 30 s" not in job.err


def test_nor_when_a_scheduler_signals_every_process(wrap):
    sigterm_ranks_first(
        job := wrap(launcher("torchrun", "wrapped.counts_signals")).wait_for("ready")
    )
    assert (job.end(STOPPING), job.ranks("saved")) == (143, [0, 1]), job


def test_a_stop_of_the_launchers_own_has_its_deadline_and_not_ours(wrap):
    argv, flags = launcher("torchrun", "wrapped.counts_signals"), ["--shutdown-timeout=1"]
    job = wrap(argv, flags, JOB_WRITE_TAKES="3").wait_for("ready")
    [inner] = [each for each in job.matching(TORCHRUN[-1]) if each.pid != job.pid]
    job.signal(SIGTERM, inner.pid)
    assert (job.end(STOPPING), job.ranks("saved")) == (1, [0, 1]), job


@pytest.mark.long
def test_a_shell_that_dies_of_the_signal_does_not_keep_it_from_its_launcher(wrap):
    job = wrap(["sh", "-c", '"$@"; true', "sh", *launcher("fork", "wrapped.cooperates")])
    sigterm(job.wait_for("ready"))
    assert (job.end(STOPPING), job.ranks("saved")) == (143, [0, 1]), job


@pytest.mark.long
@pytest.mark.waits
def test_one_that_never_passes_it_on_leaves_the_ranks_the_last_tenth(wrap, write):
    script = write("""
        import signal, subprocess, sys
        signal.signal(signal.SIGTERM, lambda *_: None)
        subprocess.run(sys.argv[1:])
    """)
    argv = [sys.executable, script, *launcher("fork", "ddp.waits")]
    sigterm(job := wrap(argv, ["--shutdown-timeout=30"]).wait_for("ready"))
    assert job.end() == 143
    assert [each["kind"] for each in job.events("caught")] == ["SystemExit"] * 2, job


SUITE = """
    import events, multiprocessing, os, pytest, torch, torch.distributed as dist
    def meet(rank, file, fails=False):
        dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
        dist.barrier()
        if fails:
            open(f"{file}.{rank}", "w").close()
            events.wait(lambda: os.path.exists(f"{file}.0"))
            assert not rank
        dist.destroy_process_group()
    def start(*args, target=meet):
        (child := multiprocessing.get_context("fork").Process(target=target, args=args)).start()
        return child
    @pytest.mark.parametrize("number", range(12))
    def test_side_by_side(tmp_path, number):
        ranks = [start(r, tmp_path / name, name == "c") for r in (0, 1) for name in "abc"]
        assert [(each.join(), each.exitcode)[1] for each in ranks] == [0] * 5 + [1]
    def outlasts_two_peers(folder):
        for name in "ab":
            dist.init_process_group("gloo", f"file://{folder}/{name}", rank=0, world_size=2)
            dist.barrier()
            dist.destroy_process_group()
    def comes_late(file):
        dist.init_process_group("gloo", f"file://{file}", rank=1, world_size=2)
        events.wait(lambda: False, 5)
        dist.barrier()
    def test_with_a_rank_that_goes_on_to_the_next_group(tmp_path):
        stayer = start(tmp_path, target=outlasts_two_peers)
        start(1, tmp_path / "a").join()
        start(tmp_path / "b", target=comes_late).join()
        assert (stayer.join(), stayer.exitcode)[1] == 0
    def deadlock(rank, file):
        dist.init_process_group("gloo", f"file://{file}", rank=rank, world_size=2)
        dist.recv(torch.zeros(1), 1 - rank)
    def test_deadlocks(tmp_path):
        events.emit("passed")
        for each in [start(rank, tmp_path / "a", target=deadlock) for rank in (0, 1)]:
            each.join()
"""


@pytest.mark.long
@pytest.mark.waits
def test_pytest_may_run_many_jobs_in_turn_and_side_by_side(wrap, write):
    argv = [sys.executable, "-m", "pytest", "-x", "--basetemp=temp", write(SUITE, "test_inner.py")]
    job = wrap(argv, ["--hang-timeout=200"], PYTEST_XDIST_WORKER=None)
    assert (job.end(), job.ranks("passed")) == (124, [-1]), job
    assert job.err.count("nccl_spawn: deadlock: ") == 1 and "test_inner.py:" in job.err


@pytest.mark.long
def test_a_failure_that_a_test_has_expected_is_not_named_as_the_cause(wrap, write):
    suite = write(f"{SUITE}\n    def test_fails(): assert False", "test_inner.py")
    argv = [
        sys.executable,
        "-m",
        "pytest",
        "--basetemp=temp",
        suite,
        "-k",
        "by_side and 11 or fails",
    ]
    job = wrap(argv, PYTEST_XDIST_WORKER=None)
    assert (job.end(), job.report["cause"]["kind"]) == (1, "command"), job
    assert job.err.endswith("nccl_spawn: the command ended with exit code 1\n")


@pytest.mark.sim
def test_nccl_is_not_aborted_under_ranks_that_we_cannot_warn(spawn, sim, tmp_path):
    """Each node has its own --wrap, and those know nothing of each other."""
    env = {"JOB_BACKEND": "nccl", "NCCL_SIM_DIR": tmp_path, **sim}
    meet = ["--nnodes=2", f"--master-port={free_port()}", "--master-addr=127.0.0.1"]
    ours = [*CLI, "--shutdown-timeout=6", "--wrap", *TORCHRUN, *meet]
    jobs = [
        spawn([*ours, f"--node-rank={n}", MAIN, "ddp.stuck"], env=env, events=tmp_path / "events")
        for n in (0, 1)
    ]
    jobs[0].wait_for("ready")
    ctrl_c(jobs[1])
    assert jobs[1].end(STOPPING) == 130
    assert "aborted" not in jobs[1].err and "rank 1 had to be killed" in jobs[1].err
