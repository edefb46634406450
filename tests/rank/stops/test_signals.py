"""Who gets which signal, how often, and what is raised."""

import signal
from signal import SIGCONT, SIGHUP, SIGINT, SIGKILL, SIGQUIT, SIGSTOP, SIGTERM, SIGUSR1, SIGUSR2

import psutil
import pytest

from harness import CLI, ENTRIES, STOPPING, command

pytestmark = pytest.mark.cold
both = pytest.mark.parametrize("entry", ENTRIES)


@both
@pytest.mark.parametrize("signum", [SIGINT, SIGTERM, SIGHUP, SIGQUIT])
def test_ranks_clean_up_and_then_die_by_the_signal(launch, entry, signum):
    job = launch(entry, "plain.waits").wait_for("ready")
    job.signal(signum)
    assert job.end(STOPPING) == 128 + signum
    kind = "KeyboardInterrupt" if signum == SIGINT else "SystemExit"
    assert [event["kind"] for event in job.events("caught")] == [kind, kind]
    assert job.ranks("finally") == [0, 1]
    assert [rank["exit_code"] for rank in job.report["ranks"]] == [-signum, -signum]


@both
@pytest.mark.cold(False)
def test_a_signal_to_one_rank_stops_the_job_and_is_no_success(launch, entry):
    job = launch(entry, "plain.waits").wait_for("ready")
    job.signal(SIGINT, job.rank_pid(1))
    assert job.end(STOPPING) == (130 if entry == "cli" else 1)
    assert job.ranks("finally") == [0, 1]
    assert job.report["cause"]["rank"] == 1
    if entry == "start":
        assert job.events("error")[0]["text"] == "process 1 terminated with signal SIGINT"


@both
def test_a_signal_that_a_rank_handles_itself_is_no_stop(launch, entry):
    job = launch(entry, "plain.counts_signals").wait_for("ready")
    job.signal(SIGTERM, job.rank_pid(1))
    job.wait_for("signal", 1).release()
    assert job.end() == 0
    assert job.ranks("signal") == [1]


@pytest.mark.parametrize("signum", [SIGTERM, SIGUSR1])
def test_a_rank_that_already_had_the_signal_does_not_get_it_again(launch, signum):
    job = launch("cli", "plain.counts_signals").wait_for("ready")
    job.signal(SIGSTOP)  # so that the launcher sees both signals at one moment, however slow we are
    job.signal(signum, job.rank_pid(0))
    job.wait_for("signal", 1).signal(signum)
    job.signal(SIGCONT)
    job.wait_for("signal", 2).release()
    job.end()
    assert job.ranks("signal") == [0, 1]


def test_user_signals_reach_each_rank_once_and_start_no_timer(launch):
    job = launch("cli", "plain.counts_signals", flags=["--shutdown-timeout=0"]).wait_for("ready")
    for count, signum in enumerate([SIGUSR1, SIGUSR2, SIGUSR1], start=1):
        job.signal(signum)
        job.wait_for("signal", 2 * count)
    job.release()
    assert job.end() == 0
    for rank in (0, 1):
        heard = [event["signum"] for event in job.events("signal") if event["rank"] == rank]
        assert heard == [SIGUSR1, SIGUSR2, SIGUSR1]


@both
def test_a_second_ctrl_c_kills_after_the_notice(launch, entry):
    job = launch(entry, "plain.slow_clean_up").wait_for("ready")
    job.signal_group(SIGINT)
    job.wait_for_output("waiting up to 30 s for ranks 0 and 1 at events.py:")
    assert "Ctrl-C" not in job.err  # it has no terminal
    job.signal_group(SIGINT)
    assert job.end(STOPPING) == 130
    assert not job.events("finally")


@both
def test_clean_up_is_killed_at_the_deadline(launch, entry):
    job = launch(entry, "plain.slow_clean_up", env={"NCCL_SPAWN_SHUTDOWN_TIMEOUT": "1"})
    job.wait_for("ready").signal(SIGTERM)
    assert job.end(STOPPING) == 143
    assert [rank["end"] for rank in job.report["ranks"]] == ["killed", "killed"]


@both
def test_a_signal_ignored_at_start_stays_ignored(spawn, entry):
    job = spawn(["nohup", *command(entry, "plain.waits")]).wait_for("ready")
    job.signal_group(SIGHUP)
    job.signal(SIGHUP, job.rank_pid(0))
    job.release()
    assert job.end() == 0


def test_a_handler_that_chains_to_ours_is_not_cut_short(launch):
    job = launch("cli", "plain.chains_handlers").wait_for("ready")
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143
    assert job.ranks("saved") == [0, 1]


def test_a_stopped_rank_still_cleans_up(launch):
    job = launch("cli", "plain.waits").wait_for("ready")
    job.signal(SIGSTOP, job.rank_pid(1))
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143
    assert job.ranks("finally") == [0, 1]


def test_an_interrupt_that_python_drops_is_raised_again(cli):
    job = cli("""
        import events
        class Slow:
            def __del__(self):
                events.emit("ready")
                events.idle()
        with events.clean_up():
            Slow()
            events.idle()
    """).wait_for("ready")
    job.signal(SIGINT)
    assert job.end(STOPPING) == 130
    assert job.ranks("finally") == [0, 1]


@both
@pytest.mark.parametrize("holder", ["file", "finalizer", "generator", "pipe"])
def test_an_interrupted_rank_exits_normally_so_what_it_holds_is_written(launch, entry, holder):
    job = launch(entry, "unwritten.waits", env={"JOB_HOW": holder}).wait_for("ready")
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143
    assert (job.folder / "data1").read_text() == "kept"


@pytest.mark.parametrize(
    "line",
    ["pathlib.Path(name).write_text('kept')", "safetensors.numpy.save_file({}, name)"],
    ids=["open", "a guarded writer"],
)
@pytest.mark.parametrize("status", [0, 143])
def test_a_finalizer_can_write_a_file_at_exit(cli, line, status):
    job = cli(f"""
        import events, pathlib, safetensors.numpy
        name = f"data{{events.rank}}"
        class Logger:
            def __del__(self):
                {line}
        logger = Logger()
        events.emit("ready")
        events.gate()
    """).wait_for("ready")
    job.signal(SIGTERM) if status else job.release()
    assert (job.end(STOPPING), "Exception" in job.err) == (status, False), job
    assert (job.folder / "data1").read_bytes()


@pytest.mark.parametrize(
    ("signum", "handler", "searches"),
    [(SIGTERM, "", False), (SIGTERM, "signal.signal(15, leave)", True), (SIGINT, "", True)],
)
def test_only_a_rank_that_torch_would_kill_skips_the_last_search(cli, signum, handler, searches):
    job = cli(f"""
        import events, os, signal, warnings
        warnings.simplefilter("always")
        def leave(*_):
            raise SystemExit(1)
        leave.file = open(os.devnull, "rb")
        {handler}
        events.emit("ready")
        events.idle()
    """).wait_for("ready")
    job.signal(signum)
    job.end(STOPPING)
    assert ("unclosed file" in job.err) == searches, job


def test_nor_does_one_whose_own_error_came_before_the_signal(cli):
    job = cli("""
        import atexit, events, os, signal, warnings
        warnings.simplefilter("always")
        def leave():
            signal.raise_signal(signal.SIGTERM)
        leave.file = open(os.devnull, "rb")
        atexit.register(leave)
        raise ValueError
    """, "--nproc-per-node=1")  # fmt: skip
    job.end()
    assert "unclosed file" in job.err, job


def test_a_signal_to_a_ranks_forked_child_is_not_the_ranks(cli):
    job = cli("""
        import events, multiprocessing
        def child():
            events.emit(f"child{events.rank}")
            events.idle()
        process = multiprocessing.get_context("fork").Process(target=child)
        process.start()
        events.wait_for(f"child{events.rank}")
        process.terminate()
        process.join()
        assert process.exitcode == -15
    """)
    assert job.end() == 0, job


def test_asyncio_taking_the_wake_up_descriptor_changes_nothing(cli):
    job = cli("""
        import asyncio, events, signal
        async def main():
            asyncio.get_running_loop().add_signal_handler(signal.SIGUSR1, print)
            events.emit("began")
            await asyncio.sleep(events.LIFE)
        with events.clean_up():
            asyncio.run(main())
    """).wait_for("began")
    job.signal(SIGTERM, job.rank_pid(1))
    assert job.end(STOPPING) == 143
    assert job.ranks("finally") == [0, 1]


def test_the_guardian_is_replaced_when_it_and_its_shell_are_killed(launch):
    job = launch("cli", "plain.has_children").wait_for("ready")
    old = job.matching("guardian-of-job")
    job.send(SIGKILL, old)
    job.until(lambda: len(set(job.matching("guardian-of-job")) - set(old)) == 2, "a new guardian")
    job.signal(SIGKILL)
    assert job.end(STOPPING) == 137


@pytest.mark.parametrize(
    ("entry", "method"), [("cli", None), ("start", "spawn"), ("start", "fork")]
)
def test_titles_show_the_role_and_the_script_and_spare_the_variables(launch, entry, method):
    job = launch(entry, "plain.waits", options={"start_method": method}).wait_for("ready")
    for rank in (0, 1):
        process = psutil.Process(job.rank_pid(rank))
        title = " ".join(process.cmdline())
        assert title.startswith(f"nccl_spawn rank {rank}: ")
        assert "main.py" in title
        assert process.name().startswith("python")
    assert len(job.matching("nccl_spawn supervisor: ")) == (entry == "cli")
    for process in job.matching("main.py"):
        assert process.environ()["JOB_EVENTS"] == str(job.events_path)


def test_as_pid_1_it_reaps_orphans_and_obeys_sigterm(spawn, write):
    namespace = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if spawn([*namespace, "true"]).end() != 0:
        pytest.skip("needs the right to make a pid namespace")
    script = write("""
        import events, os, subprocess, time
        orphan = int(subprocess.check_output("sleep 0.1 >/dev/null & echo $!", shell=True))
        for _ in range(100 * events.LIFE):
            if not os.path.exists(f"/proc/{orphan}"):
                break
            time.sleep(0.01)
        with events.clean_up():
            events.emit("ready", parent=os.getppid())
            events.idle()
    """)
    job = spawn([*namespace, *CLI, "--nproc-per-node=2", script]).wait_for("ready")
    assert job.events("ready")[0]["parent"] == 1
    job.send(signal.SIGTERM, job.matching("nccl_spawn supervisor"))
    assert job.end(STOPPING) == 143
    assert job.ranks("finally") == [0, 1]
