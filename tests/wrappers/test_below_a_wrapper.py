"""A Python that makes the job's group is a rank, whatever stands between it and us."""

import json
import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from signal import SIGINT, SIGKILL, SIGTERM, SIGURG

import psutil
import pytest

from nccl_spawn._policy.blame import SAME_SIGNAL

from harness import CLI, JOBS, MAIN, ROOT, STOPPING, command, meeting
from harness.faults import ctrl_c, sigterm, sigterm_ranks_first
from harness.marks import long, needs, peer

LINUX = tuple(map(int, re.findall(r"\d+", os.uname().release)[:2]))
PYTHON = shlex.join([sys.executable, str(MAIN)])
# In place of a shell, where that is not the point: its children can be warm.
WRAPPER = """
    import os, subprocess, sys
    for _ in range(int(os.environ.get("JOB_TRIES", 1))):
        if not (status := subprocess.call([sys.executable, *sys.argv[1:]])):
            break
    sys.exit(0 if "JOB_HIDES" in os.environ else status if status >= 0 else 128 - status)
"""


@pytest.fixture
def below(spawn, write):
    """`line` is a shell's, with {} for the rank."""

    def start(workload, line=None, flags=(), nprocs=2, **env):
        wrapper = [sys.executable, write(WRAPPER, "wrapper.py"), MAIN, workload]
        wrapper = ["bash", "-c", line.replace("{}", f"{PYTHON} {workload}")] if line else wrapper
        argv = [*CLI, f"--nproc-per-node={nprocs}", "--report=report.json", *flags, "--no-python"]
        return spawn([*argv, *wrapper], env={"JOB_ALL_WARM": "1", **env})

    return start


def assert_told_and_freed(job):
    job.wait_for_output("deadlock: ranks 0 and 1")
    ctrl_c(job)
    assert job.end(STOPPING) == 130, job
    assert job.ranks("finally") == [0, 1], job
    ranks = [(each["pid"], each["end"]) for each in job.report["ranks"]]
    assert ranks == [(job.rank_pid(rank), "stopped") for rank in (0, 1)]
    assert "not watched" not in job.err and "nccl_spawn/_" not in job.err


@pytest.mark.parametrize(
    "line",
    [
        "{} | cat",
        long("exec {}"),
        long(f"PYTHONPATH={shlex.quote(str(MAIN.parent))} {{}}; true"),
    ],
)
def test_a_deadlock_is_told_and_ctrl_c_frees_it(below, line):
    assert_told_and_freed(below("ddp.deadlocks", line))


@pytest.mark.clients
def test_so_it_is_under_uv(below):
    needs("uv")
    uv = [
        sys.executable,
        "-m",
        "uv",
        "run",
        "--no-project",
        "--offline",
        "--python",
        sys.executable,
    ]
    assert_told_and_freed(below("ddp.deadlocks", f"{shlex.join(uv)} {{}}"))


@pytest.mark.parametrize("entry", ["cli", long("start")])
def test_so_it_is_below_a_script_that_we_have_launched(spawn, write, entry):
    script = write(f"""
        import nccl_spawn, os, subprocess, sys
        def work(rank=None):
            subprocess.run([sys.executable, {str(MAIN)!r}, "ddp.deadlocks"])
        if __name__ == "__main__":
            work() if "RANK" in os.environ else nccl_spawn.run(work, nprocs=2)
    """)
    launcher = [*CLI, "--nproc-per-node=2"] if entry == "cli" else [sys.executable]
    job = spawn([*launcher, script], env={"JOB_ALL_WARM": "1"}).wait_for_output("deadlock: ranks")
    sigterm(job)
    assert job.end(STOPPING) == 143
    assert job.ranks("finally") == [0, 1], job


@pytest.mark.parametrize(
    ("how", "status", "last_words"),
    [
        ("raises", 1, "ValueError: boom"),
        ("exit(3)", 3, "ended with exit code 3"),
        ("_exit(3)", 3, "ended with exit code 3"),
        ("segfault", 139, "in segfault"),
        ("returns", 0, ""),
        ("_exit(0)", 0, ""),
        ("exit(5), caught", 0, ""),
        ("exit(5), replaced", 0, ""),
    ],
)
def test_its_failure_is_the_jobs_though_the_wrapper_hides_it(below, how, status, last_words):
    job = below("wrapped.ends", JOB_HOW=how, JOB_HIDES="1")
    assert job.end(STOPPING) == status, job
    assert last_words in job.err.rpartition("nccl_spawn: ")[2], job
    assert job.report["cause"]["rank"] == (1 if status else None)
    assert job.ranks("at exit") == ([0] if how.startswith(("_", "seg")) else [0, 1]), job
    assert job.ranks("saved") == [0], job


@pytest.mark.parametrize("raises", ["sys.exit(5)", "signal.raise_signal(signal.SIGINT)"])
def test_an_exception_that_the_scripts_top_level_has_caught_is_not_its_end(cli, raises):
    script = f"""
        import signal, sys, time, torch.distributed as dist
        dist.init_process_group("gloo")
        try:
            dist.get_rank() and {raises}
        except BaseException:
            pass
        unflushed = open(f"rank{{dist.get_rank()}}", "w")
        unflushed.write("kept")
        dist.barrier()
    """
    job = cli(script, "--report=report.json", "--no-python", "sh", "-c", f"{sys.executable} $0; :")
    assert (job.end(), job.err, (job.folder / "rank1").read_text()) == (0, "", "kept"), job
    assert [each["end"] for each in job.report["ranks"]] == ["finished"] * 2


@pytest.mark.parametrize("fault", ["fails", "is signalled"])
def test_a_rank_that_should_stop_has_cut_short_is_no_success_to_its_wrapper(below, fault):
    job = below("wrapped.cooperates_alone", "{} && echo exported; :").wait_for("ready")
    job.release() if fault == "fails" else job.signal(SIGTERM, job.rank_pid(1))
    assert (job.end(STOPPING), job.out) == (1 if fault == "fails" else 143, ""), job
    assert job.report["ranks"][0]["end"] in ("finished", "stopped") and "rank 0" not in job.err, job


def test_a_peer_that_waits_for_it_is_freed(below, backend):
    (job := below("ddp.raises", JOB_HIDES="1", **backend)).wait_for("ready").release()
    assert (job.end(STOPPING), job.ranks("finally")) == (1, [0, 1]), job
    assert job.err.endswith("ValueError: boom\n")


@pytest.mark.skipif(LINUX < (6, 15), reason="this kernel tells a status to the parent alone")
def test_so_is_a_sigkill(below):
    job = below("wrapped.ends", JOB_HOW="killed", JOB_HIDES="1")
    assert job.end(STOPPING) == 137, job
    assert f"rank 1 (pid {job.rank_pid(1)}) ended with signal SIGKILL" in job.err


@pytest.mark.long
def test_with_no_handler_it_cleans_up_and_dies_of_the_signal(below):
    job = below("wrapped.ends", "trap : TERM; {}; echo $?", JOB_HOW="waits").wait_for("ready")
    sigterm(job)
    assert (job.end(STOPPING), job.out, job.ranks("at exit")) == (143, "143\n" * 2, [0, 1]), job
    assert job.err.count("Terminated") == 2
    assert [each["end"] for each in job.report["ranks"]] == ["stopped"] * 2


def test_a_wrapper_that_dies_above_a_healthy_rank_has_failed(below):
    job = below("ddp.waits").wait_for("ready")
    job.signal(SIGKILL, psutil.Process(job.rank_pid(1)).ppid())
    assert (job.end(STOPPING), job.report["cause"]["rank"]) == (137, 1), job


def test_a_wrapper_may_try_again(below):
    job = below("wrapped.fails_at_first", JOB_TRIES="2")
    assert (job.end(), job.ranks("ready")) == (0, [0, 1]), job


def test_should_stop_turns_true_at_one_step_and_loaders_are_spared(below):
    sigterm(job := below("wrapped.cooperates").wait_for("ready"))
    assert job.end(STOPPING) == 143
    [first, second] = [(each["step"], each["total"]) for each in job.events("saved")]
    assert first == second and first[1] == 2


@pytest.mark.parametrize(
    ("line", "stop"),
    [(None, sigterm), (None, sigterm_ranks_first), long("timeout 200 {}; true", sigterm)],
)
def test_it_gets_the_signal_once(below, line, stop):
    stop(job := below("wrapped.counts_signals", line).wait_for("ready"))
    assert job.end(STOPPING) == 143
    assert [each["signals"] for each in job.events("saved")] == [1, 1], job


@pytest.mark.parametrize("wrapper", [{}, {"JOB_HIDES": "1"}])
def test_a_job_that_a_signal_to_one_rank_has_cut_short_is_no_success(below, wrapper):
    job = below("wrapped.cooperates", **wrapper).wait_for("ready")
    job.signal(SIGTERM, job.rank_pid(1))
    assert (job.end(STOPPING), job.ranks("saved")) == (143, [0, 1]), job
    assert job.err.endswith("stopped by SIGTERM, sent to rank 1\n")


def to_the_ranks(job, signum):
    for rank in (0, 1):
        job.signal(signum, job.rank_pid(rank))


def interrupt_the_ranks(job):
    to_the_ranks(job, SIGINT)


def terminate_the_ranks(job):
    to_the_ranks(job, SIGTERM)


def wait_until_it_is_past(job):
    """Until we have heard of the SIGINT, too long ago for it to pass for the next signal."""
    subprocess.check_output([*JOBS, "show", str(job.wait_for("went on").pid)])
    time.sleep(2 * SAME_SIGNAL)


@pytest.fixture
def gone_on(launch):
    """A job whose ranks have caught a SIGINT."""

    def start(entry, how=""):
        job = launch(entry, "wrapped.outlives_ctrl_c", env={"JOB_HOW": how}).wait_for("ready")
        interrupt_the_ranks(job)
        job.wait_for("went on") if entry == "torchrun" else wait_until_it_is_past(job)
        return job

    return start


@pytest.mark.parametrize("entry", ["shell", long("wrap"), peer("torchrun")])
@pytest.mark.parametrize("stop", [sigterm, ctrl_c, interrupt_the_ranks])
def test_one_that_has_outlived_a_sigint_gets_the_next_signal(gone_on, entry, stop):
    stop(job := gone_on(entry))
    job.wait_for("saved").end(STOPPING)


@pytest.mark.parametrize("stop", [sigterm, terminate_the_ranks])
def test_so_it_does_with_no_handler_and_that_signal_is_the_cause(gone_on, stop):
    stop(job := gone_on("shell", "with no handler"))
    assert (job.end(STOPPING), job.ranks("saved")) == (143, [0, 1]), job
    assert "stopped by SIGTERM" in job.err


def test_so_it_does_in_its_next_group(gone_on):
    ctrl_c(job := gone_on("shell", "in a new group"))
    assert (job.end(STOPPING), job.ranks("saved")) == (130, [0, 1]), job


@pytest.mark.parametrize("entry", ["shell", long("wrap")])
@pytest.mark.parametrize(("how", "status"), [("raises", 1), ("segfault", 139)])
def test_that_sigint_is_not_the_cause_of_a_later_failure(gone_on, entry, how, status):
    (job := gone_on(entry, how)).release()
    assert job.end(STOPPING) == (status if entry == "shell" else 1), job
    assert (job.report["cause"]["kind"], job.report["cause"]["rank"]) == ("failure", 1), job


@pytest.mark.parametrize("entry", ["shell", long("wrap")])
def test_nor_of_a_later_deadlock_which_is_told_and_should_stop_is_false(gone_on, entry):
    (job := gone_on(entry, "deadlocks")).release()
    job.wait_for_output("deadlock: ranks 0 and 1")
    assert [each["should_stop"] for each in job.events("asked")] == [False, False]
    sigterm(job)
    assert (job.end(STOPPING), job.ranks("saved")) == (143, [0, 1]), job


@pytest.mark.long
def test_so_it_is_across_nodes(spawn, write, tmp_path, node):
    wrapper = [sys.executable, write(WRAPPER, "wrapper.py"), MAIN, "wrapped.outlives_ctrl_c"]
    shared = {"env": {"JOB_ALL_WARM": "1", "JOB_HOW": "deadlocks"}, "events": tmp_path / "events"}
    flags = ([*meeting("static", n, "127.0.0.1", node.port), "--no-python"] for n in (0, 1))
    jobs = [spawn([*CLI, "--hang-timeout=200", *each, *wrapper], **shared) for each in flags]
    for rank, job in enumerate(jobs):
        job.wait_for("ready").signal(SIGINT, job.rank_pid(rank))
    for job in jobs:
        wait_until_it_is_past(job)
    jobs[0].release()
    assert [job.end() for job in jobs] == [124, 124], jobs
    assert [each["should_stop"] for each in jobs[0].events("asked")] == [False, False]


# Rank 0's wrapper has more to do, for which it waits until the other has been reaped.
EXPORTS = """
    [ $RANK = 1 ] && echo $$ > other; {}
    [ $RANK = 1 ] && exit 0
    for _ in $(seq 2000); do [ -e /proc/$(cat other) ] && sleep 0.1; done
    sleep 1; echo exported
"""


@pytest.mark.parametrize("signum", [SIGTERM, long(SIGINT)])
def test_a_wrapper_goes_on_after_it_has_ended_its_rank_as_timeout_does(below, signum):
    job = below("wrapped.ends", EXPORTS, JOB_HOW="waits")
    to_the_ranks(job.wait_for("ready"), signum)
    assert (job.end(), job.out) == (0, "exported\n"), job


def test_a_wrappers_next_step_outlasts_a_failure_that_another_has_hidden(below):
    job = below("wrapped.ends", EXPORTS, JOB_HOW="raises")
    assert (job.end(), job.out) == (1, "exported\n"), job
    assert job.err.endswith("ValueError: boom\n")


def test_so_it_does_on_another_node(spawn, tmp_path, node):
    line = EXPORTS.replace("{}", f"{PYTHON} wrapped.ends")
    flags = ([*meeting("static", n, "127.0.0.1", node.port), "--no-python"] for n in (0, 1))
    shared = {"env": {"JOB_HOW": "raises"}, "events": tmp_path / "events", "cwd": tmp_path}
    jobs = [spawn([*CLI, *each, "bash", "-c", line], **shared) for each in flags]
    assert ([job.end() for job in jobs], jobs[0].out) == ([1, 1], "exported\n"), jobs
    assert all(job.err.endswith("ValueError: boom\n") for job in jobs), jobs


@pytest.mark.waits
def test_the_hang_timeout_holds_for_a_rank_that_cannot_take_its_sigint(below):
    job = below("ddp.raises", flags=["--hang-timeout=30"]).wait_for("ready")
    show = [*JOBS, "show", str(job.pid)]
    job.until(lambda: "waits in all_reduce" in subprocess.check_output(show, text=True), "its wait")
    job.signal(SIGINT, job.rank_pid(0))
    assert (job.end(), job.ranks("finally")) == (124, [0, 1]), job
    assert "rank 0 waits in all_reduce" in job.err


def test_handlers_that_it_had_set_before_are_kept(below):
    sigterm(job := below("wrapped.has_its_own_event_loop").wait_for("ready"))
    assert (job.end(STOPPING), job.ranks("saved")) == (143, [0, 1]), job


def shows_the_ranks(text):
    return "in waits\n      gate()" in text and "no Python stack" not in text


def test_a_signal_and_nccl_jobs_show_its_stack(below):
    job = below("ddp.waits").wait_for("ready")

    def look():
        shown = json.loads(subprocess.check_output([*JOBS, "show", str(job.pid), "--json"]))
        return shows_the_ranks(shown["picture"]) and shown

    pids = [each["pid"] for each in job.until(look, "a picture")["ranks"]]
    assert pids == [job.rank_pid(0), job.rank_pid(1)]
    job.signal(SIGURG)
    job.wait_for_output("in waits\n")


@pytest.mark.waits
def test_so_does_a_timeout(below):
    job = below("ddp.waits", flags=["--timeout=20"])
    assert job.end() == 124
    assert shows_the_ranks(job.err) and job.err.count("has passed") == 1, job


@pytest.mark.long
def test_a_private_group_makes_no_rank_and_its_failure_is_its_parents(below):
    job = below("wrapped.has_a_private_group", nprocs=1)
    assert (job.end(), [each["status"] for each in job.events("child")]) == (0, [7]), job
    assert job.err == ""


def test_a_job_within_the_job_stays_its_own(spawn):
    inner = command("cli", "ddp.deadlocks", flags=["--hang-timeout=200"])
    job = spawn([*CLI, "--report=report.json", "--wrap", *inner], env={"JOB_ALL_WARM": "1"})
    assert job.end() == 124
    assert (job.err.count("deadlock: "), job.report["ranks"]) == (1, []), job
    assert "not watched" not in job.err


@pytest.mark.long
@pytest.mark.parametrize("how", ["no package", "another release"])
def test_ranks_that_cannot_report_run_all_the_same_and_one_line_says_so(below, tmp_path, how):
    shutil.copytree(ROOT / "nccl_spawn", tmp_path / "other/nccl_spawn")
    (tmp_path / "other/nccl_spawn/_protocol/more.py").write_text("changed = True")
    other = f"PYTHONPATH={tmp_path}/other:$PYTHONPATH"
    job = below("ddp.waits", f"{'env -u NCCL_SPAWN_JOB' if how == 'no package' else other} {{}}")
    job.wait_for("ready").wait_for_output("not watched").release()
    assert (job.end(), job.err.count("\n")) == (0, 1), job


def test_a_process_outside_the_job_cannot_join_it(spawn):
    job = spawn([*CLI, "--wrap", "sh", "-c", "echo $NCCL_SPAWN_JOB; exec sleep 200"])
    address = job.until(lambda: job.out.strip(), "the variable")
    outside = command("mp", "wrapped.saves_on_ctrl_c")
    stranger = spawn(outside, env={"NCCL_SPAWN_JOB": address}).wait_for("ready")
    shown = json.loads(subprocess.check_output([*JOBS, "show", str(job.pid), "--json"]))
    assert len(shown["ranks"]) == 1
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143
    ctrl_c(stranger)
    assert stranger.wait_for("saved").end() is not None


def test_a_python_outside_a_job_imports_nothing_of_ours():
    code = "import sys; print([name for name in sys.modules if 'nccl_spawn' in name])"
    outside = {name: value for name, value in os.environ.items() if name != "NCCL_SPAWN_JOB"}
    listed = [
        subprocess.check_output([sys.executable, "-c", code], env=each, text=True)
        for each in (outside, {**outside, "NCCL_SPAWN_JOB": "x"})
    ]
    assert listed[0] == "[]\n" != listed[1]


@pytest.mark.parametrize(
    "workload", ["ddp.deadlocks", *map(long, ["wrapped.cooperates", "wrapped.ends"])]
)
def test_it_holds_across_nodes(spawn, write, tmp_path, node, workload):
    wrapper = ["--no-python", sys.executable, write(WRAPPER, "wrapper.py"), MAIN, workload]
    env = {"JOB_ALL_WARM": "1", "JOB_HOW": "raises"}
    flags = ([*meeting("static", n, "127.0.0.1", node.port), *wrapper] for n in (0, 1))
    jobs = [spawn([*CLI, *each], env=env, events=tmp_path / "events") for each in flags]
    if workload == "wrapped.ends":
        assert [job.end() for job in jobs] == [1, 1]
        assert all(job.err.endswith("ValueError: boom\n") for job in jobs), jobs
        return
    jobs[0].wait_for("ready")
    workload == "ddp.deadlocks" and jobs[1].wait_for_output("deadlock: ranks 0 and 1")
    sigterm(jobs[1])
    assert [job.end(STOPPING) for job in jobs] == [143, 143]
    assert jobs[0].ranks("finally") == [0, 1], jobs[0]
    assert len({each["step"] for each in jobs[0].events("saved")}) == (workload != "ddp.deadlocks")


@pytest.mark.sim
def test_a_rank_that_a_sigint_has_ended_exits_although_its_peer_has_gpu_work(below, sim):
    job = below("ddp.unmatched", flags=["--shutdown-timeout=15"], JOB_BACKEND="nccl", **sim)
    job.wait_for("ready").signal(SIGINT, job.rank_pid(0))
    assert (job.end(), job.ranks("finally")) == (130, [0, 1]), job


@pytest.mark.sim
def test_a_stuck_rank_that_alone_gets_a_fatal_signal_does_not_take_the_grace(below, sim):
    job = below("ddp.stuck", flags=["--shutdown-timeout=200"], JOB_BACKEND="nccl", **sim)
    job.wait_for("ready")
    show = [*JOBS, "show", str(job.pid)]
    job.until(lambda: "has queued" in subprocess.check_output(show, text=True), "its wait")
    job.signal(SIGTERM, job.rank_pid(1))
    assert (job.end(STOPPING), job.ranks("finally")) == (143, [0, 1]), job
