"""Hangs that cannot be proven are explained all the same, and work is left in peace."""

import re
from signal import SIGABRT, SIGINT, SIGURG

import pytest

from harness import STOPPING, command, workload_file
from harness.marks import TORCH, long, needs

pytestmark = pytest.mark.waits
STOPS = ["--hang-timeout=200"]  # so only a proven deadlock can stop the job
DOUBT = "This is no proof of a deadlock: "


def at(comment, workload="standstills"):
    lines = workload_file(workload).read_text().splitlines()
    [number] = [n for n, line in enumerate(lines, 1) if line.endswith(f"# {comment}")]
    return f"{workload}.py:{number}"


def explained(job):
    """By a verdict or as a standstill."""
    job.until(lambda: "left as it is" in job.err or job.standstills, "an explanation")
    return job.err + "".join(job.standstills)


def clients(*values):
    return pytest.param(*values, marks=pytest.mark.clients)


@pytest.mark.parametrize(
    ("work", "how", "expected"),
    [
        (
            "late",
            "",
            ["rank 1 never entered it", "# before its first group", "rank 1 may yet go on"],
        ),
        ("awaits_a_pool", "fork", ["its worker:\n", "# in a pool's task"]),
        long("awaits_a_pool", "spawn", ["its worker:\n", "# in a pool's task"]),
        long("awaits_a_pool", "forkserver", ["its worker:\n", "# in a pool's task"]),
        clients("awaits_a_pool", "datasets", ["2 times its worker:\n", "# in a pool's task"]),
        long("one_seat", "", ["ranks 0 and 1 each call init_process_group with rank=1"]),
        long(
            "ends_beside_a_thread", "", ["has ended, but its thread 'uploads', at standstills.py"]
        ),
        long("ends_with_an_unread_queue", "", ["nobody reads what it has put on a"]),
        long("polls_a_lock", "", ["ranks 0 and 1: the lock file /", "/build.lock is taken"]),
        long("polls_a_lock", "filelock", ["/build.lock is taken. A live process holds it"]),
        long("spins_on_a_file", "", ["ranks 0 and 1 may yet go on"]),
        long("tags_differ", "", ["with tag 7", "with tag 8", "'prefetch' may yet use a group"]),
        long("has_a_heartbeat", "", ["# beside a heartbeat", "'heartbeat' may yet use a group"]),
        long("is_paused", "", ["and paused", "we have no answer from rank 1"]),
    ],
)
def test_a_standstill_is_explained_and_stops_nothing(launch, work, how, expected):
    how == "datasets" and needs(how)
    job = launch("cli", f"standstills.{work}", env={"JOB_HOW": how})
    told = job.standstill()
    assert [each for each in [*expected, DOUBT] if each not in told] == [], told
    assert not re.search(r"<string>|/nccl_spawn/", told), told
    assert job.status is None and "deadlock:" not in job.err


@pytest.mark.long
@pytest.mark.parametrize("entry", ["start", "shell", "wrap"])
def test_so_it_is_however_the_ranks_were_started(launch, entry):
    told = launch(entry, "standstills.awaits_a_pool", env={"JOB_HOW": "fork"}).standstill()
    assert "# in a pool's task" in told


def test_a_port_that_two_ranks_0_want_is_explained(launch):
    job = launch("cli", "standstills.all_are_rank_0")
    assert job.end() == 1
    assert "another rank has also called init_process_group with rank=0" in job.err, job


@pytest.mark.long
def test_every_node_tells_of_a_late_one(node):
    waiting, _ = (node(n, "static", "standstills.late") for n in range(2))
    assert "# before its first group" in waiting.standstill()


@pytest.mark.sim
def test_a_rank_that_spins_in_a_wait_for_the_gpu_is_not_working(launch, sim):
    job = launch("cli", "standstills.spins_on_the_gpu", env={**sim, "JOB_BACKEND": "nccl"})
    finding = r"rank 1 has queued all_reduce, collective 2 at standstills.py:\d+; rank 0 never"
    assert re.search(finding, job.standstill())


@pytest.mark.long
def test_it_is_told_once_for_each_place(launch):
    job = launch("cli", "standstills.sleeps_twice_at_one_line_and_then_at_another")
    job.until(lambda: "gate()" in "".join(job.standstills), "the second place")
    job.release()
    assert (job.end(), len(job.standstills)) == (0, 2), job


@pytest.mark.long
@pytest.mark.parametrize(
    ("work", "how"),
    [
        *(("works", how) for how in ("computes", "writes", "downloads", "child")),
        ("is_starved", ""),
        ("has_a_heartbeat", "joined"),
        ("sleeps_with_no_group", ""),
        ("is_at_a_prompt", ""),
    ],
)
def test_a_job_that_works_has_no_group_or_is_being_debugged_is_silent(launch, work, how):
    flags = ["--hang-timeout=12"] * (work == "is_at_a_prompt")
    job = launch("cli", f"standstills.{work}", flags=flags, env={"JOB_HOW": how})
    assert (job.end(), job.err, job.standstills) == (0, "", []), job


@pytest.mark.long
def test_work_on_another_node_counts(node):
    jobs = [node(n, "static", "standstills.works", env={"JOB_HOW": "child"}) for n in range(2)]
    assert [(job.end(), job.standstills) for job in jobs] == [(0, [])] * 2


@pytest.mark.clients
@pytest.mark.parametrize("how", ["Trainer", "FSDP2"])
def test_real_training_prints_nothing(launch, tmp_path_factory, how):
    needs("transformers")
    # Inductor's locks are there, and a wait for another test's job would be a true standstill.
    env = {"JOB_HOW": how, "TMPDIR": str(tmp_path_factory.mktemp("t"))}
    job = launch("cli", "standstills.trains_for_real", env={**env, "TORCHINDUCTOR_CACHE_DIR": None})
    assert (job.end(400), "nccl_spawn" in job.err, job.standstills) == (0, False, []), job


def test_the_hang_timeout_counts_from_init_process_group(launch):
    job = launch("cli", "reported.world_too_large", flags=["--hang-timeout=4"])
    assert job.end() == 124, job
    assert "waits for a world of 3, but this job has 2: rank 2 never came" in job.err


@pytest.mark.long
def test_but_not_from_a_long_call_before_it(cli):
    script = "import ddp, events, time; time.sleep(8 + 3 * events.rank); ddp.init()"
    assert (job := cli(script, "--hang-timeout=7")).end() == 0, job


@pytest.mark.parametrize("how", ["init", long("new_group")])
def test_ctrl_c_during_start_up_is_quick_and_prints_no_native_frames(launch, how):
    job = launch("cli", "standstills.is_stopped_while_it_starts", env={"JOB_HOW": how})
    job.standstill()
    job.signal_group(SIGINT)
    assert job.end(STOPPING) == 130, job
    assert "frame #" not in job.err


@pytest.mark.parametrize(("entry", "how"), [("cli", ""), long("cli", "handler"), long("start", "")])
def test_after_a_groups_timeout_the_awaited_rank_is_the_cause(launch, backend, entry, how):
    env = {**backend, "JOB_HOW": how, "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "100"}
    job = launch(entry, "standstills.outlasts_the_groups_timeout", 4, env=env)
    assert job.end() in (1, 134), job
    last = job.err.rpartition("nccl_spawn: ")[2]
    assert "# too slow" in last and job.report["cause"]["rank"] == 2, job
    assert "while it waited for rank 2, which was at" in last
    assert job.report["ranks"][2]["stack"]


@pytest.mark.sim
@pytest.mark.parametrize(("how", "cause"), [("all_reduce", 1), ("recv", 1), ("comes", 0)])
def test_an_abort_after_a_wait_is_the_fault_of_a_rank_that_never_came(launch, sim, how, cause):
    """torch ends the wait first, and may take its time to end the process."""
    if TORCH >= (2, 15):
        pytest.skip("nccl2 warns us, so its abort gives no value")
    env = {**sim, "JOB_BACKEND": "nccl", "JOB_HOW": how, "TORCH_NCCL_ASYNC_ERROR_HANDLING": "2"}
    env["TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC"] = "100"
    job = launch("cli", "standstills.goes_on_after_a_wait", 3, env=env).wait_for("went on", 3)
    job.signal(SIGURG)  # so the supervisor knows that the wait is over
    job.wait_for_output("in goes_on_after_a_wait")
    job.signal(SIGABRT, job.rank_pid(0))
    assert (job.end(STOPPING), job.report["cause"]["rank"]) == (134, cause), job
    assert ("while it waited for rank 1, which" in job.err) == (cause == 1)


REPORTED = [
    ("a_port_each", ["deadlock: ", "the ranks meet at different places (rank 0: port "]),
    long("world_too_large", ["rank 2 never came to port"]),
    long(
        "uneven_validation", ["rank 1 in FSDP's all_gather of weights at reported.py", "batch more"]
    ),
    long("state_on_rank_zero", ["deadlock: ", "# alone"]),
    long("worker_inherits_a_lock", ["its data loader's worker:", "# held at the fork"]),
    long("joins_before_it_reads", ["its worker cannot end until somebody reads"]),
    ("gathers_by_the_data", ["likely fell out of step at collective 42 "]),
    long("reads_half_a_line", ["# no newline comes", "its child: sleep 200"]),
    long("pool_loses_a_worker", ["one has likely died with its task"]),
    clients("evaluates_on_the_main_process", ["# on one process", "DDP's gradient reduction"]),
    clients("stops_early_on_one_rank", ["deadlock: ", "trainer.py", "through "]),
]


@pytest.mark.parametrize(("work", "expected"), REPORTED)
def test_a_reported_hang_gets_the_fact_that_its_author_needed(launch, request, work, expected):
    if work in ("uneven_validation", "state_on_rank_zero") and TORCH < (2, 6):
        pytest.skip("needs FSDP2")
    if request.node.get_closest_marker("clients"):
        needs("transformers")
    told = explained(job := launch("cli", f"reported.{work}"))
    assert [each for each in expected if each not in told] == [], job


@pytest.mark.parametrize("how", ["", long("long ago"), long("leaves"), long("never")])
def test_the_collective_at_which_the_ranks_fell_out_of_step_is_named(launch, how):
    job = launch("cli", "standstills.falls_out_of_step", flags=STOPS, env={"JOB_HOW": how})
    assert job.end() == (1 if how == "leaves" else 124), job
    line = job.err.splitlines()[-1]
    if how == "never":
        assert "out of step" not in job.err
    else:
        assert "likely fell out of step at collective 11 of the default Gloo group" in line, job
        assert re.search(rf"rank 0 called all_reduce at \S+ from {at('one too many')}", line)
        assert (at("the norm") in line) == (how != "long ago")


@pytest.mark.long
def test_the_hang_timeout_holds_although_our_signal_ends_the_call(launch):
    job = launch("cli", "standstills.sleeps_with_the_gil", flags=["--hang-timeout=3"])
    assert job.end() == 124, job


@pytest.mark.long
def test_a_wait_in_an_exit_handler_is_called_that(launch):
    assert "this is an exit handler" in explained(
        launch("cli", "standstills.waits_in_an_exit_handler")
    )


def test_calls_of_new_group_that_differ_are_named(launch):
    job = launch("cli", "standstills.groups_differ", 3)
    assert "group 1 is [0, 1] in ranks 0 and 1, but [1, 2] in rank 2" in explained(job), job


@pytest.mark.parametrize("stream", ["file", "pipe"])
def test_a_message_begins_on_a_line_of_its_own(spawn, stream):
    argv = command("cli", "standstills.hangs_in_a_progress_bar", flags=STOPS)
    job = spawn(["sh", "-c", '"$@" 2>&1 | cat >&2', "sh", *argv] if stream == "pipe" else argv)
    job.end()
    assert "|\nnccl_spawn: deadlock: " in job.err
    assert stream == "pipe" or "\n\n" not in job.err


@pytest.mark.sim
@pytest.mark.parametrize(
    "how",
    [
        *("side_stream", "side_stream_and_cpu", "read_on_a_side_stream", "coalesced"),
        *("functional_send", "functional_crosswise"),
    ],
)
def test_healthy_jobs_with_slow_kernels_get_no_verdict(launch, sim, how):
    env = {**sim, "JOB_BACKEND": "nccl", "JOB_HOW": how}
    job = launch("cli", "slow_kernels.one_kind", flags=STOPS, env=env)
    assert job.end() == 0, job


@pytest.mark.sim
def test_a_deadlock_after_a_coalesced_batch_is_still_proven(launch, sim):
    env = {**sim, "JOB_BACKEND": "nccl"}
    job = launch("cli", "slow_kernels.deadlocks_after_a_batch", flags=STOPS, env=env)
    assert (job.end(), job.report["cause"]["deadlock"]) == (124, True), job
    assert [each["number"] for each in job.report["cause"]["waits"]] == [6, 6]
