"""Each scenario under torch's launcher and ours. They agree, or differ by a gain of the docs.

Where the result is written down here, torch's half is a test of its own, marked `peer`.
"""

import sys
from signal import SIGHUP, SIGINT, SIGTERM

import pytest

from harness import CLI, MAIN, SHORT_GRACE, STOPPING, TORCHRUN, free_port, told
from harness.marks import ONE_ENTRY, needs, peer

PEERS = {"cli": "torchrun", "start": "mp"}
any_launcher = pytest.mark.parametrize("launcher", [*ONE_ENTRY, *map(peer, PEERS.values())])
command_lines = pytest.mark.parametrize("launcher", ["cli", peer("torchrun")])
SAVED = ["saved after 1 signal"]
# Scenario: what rank 0 tells under torch's launcher, and under ours where that is a gain.
AFTER_A_FAILURE = {
    "handles_only_over_the_default": (SAVED,),
    "calls_the_previous_handler": (["flushed"],),
    "dies_by_the_default_after_its_clean_up": ([],),
    "resets_its_handler_and_saves": (SAVED,),
    "handles_in_an_event_loop": (["saved"],),
    "swallows_in_its_loop": ([],),
    "swallows_in_a_helper": ([],),
    "swallows_late_in_a_step": ([],),
    "swallows_in_a_rare_branch": ([],),
    "executes_the_trainer": (SAVED,),
    "handles_in_c": (SAVED,),
    "takes_it_with_sigwait": (SAVED,),
    "mocks_the_primitives": (["[]"],),
    "has_idle_threads": ([],),
    "leaves_a_queue_unread": ([],),
    "leaves_its_save_to_a_timer": (["saved"],),
    "leaves_its_save_to_an_event_loop": (["saved"],),
    "spawns_its_own_ranks": ([],),
    "is_still_spawning_its_own_ranks": ([],),
    "is_in_a_fork_hook_of_its_own_spawn": ([],),
    # SIGTERM raises, so clean-up runs.
    "restores_every_handler": ([], ["finally"]),
    "saves_in_except": ([], ["saved"]),
    "saves_after_the_block": ([], ["saved"]),
    "saves_at_the_top_of_its_loop": ([], ["saved"]),
    "saves_after_running_out_its_epochs": ([], ["saved"]),
    "saves_behind_a_flag_inside_its_try": ([], ["saved"]),
    "saves_after_a_comprehension": ([], ["saved"]),
    "waits_for_a_daemon_that_saves": ([], ["saved"]),
}


@pytest.fixture(params=ONE_ENTRY)
def entry(request):
    return request.param


@pytest.fixture
def side_by_side(launch):
    def start(entry, workload, **options):
        return [launch(each, workload, **options) for each in (entry, PEERS[entry])]

    return start


@any_launcher
@pytest.mark.parametrize("scenario", AFTER_A_FAILURE)
def test_after_a_peers_failure(launch, launcher, scenario):
    job = launch(launcher, f"habits.{scenario}").wait_for("ready", 1)
    assert job.end(STOPPING) == 1, job
    assert told(job) == AFTER_A_FAILURE[scenario][-1 if launcher in PEERS else 0], job
    if launcher in PEERS:
        assert job.report["cause"]["rank"] == 1
        assert "killed" not in job.err
        has_resumed = "went back to its work at " in job.err
        assert has_resumed == scenario.startswith("swallows")


@command_lines
@pytest.mark.parametrize(
    ("scenario", "expected"),
    [
        ("runs_the_trainer", SAVED),
        ("runs_the_trainer_in_a_shell", SAVED),
        ("joins_a_forked_trainer", SAVED),
        ("kills_the_trainer_in_finally", SAVED),
        ("joins_a_daemon_that_trains", SAVED),
        pytest.param("runs_the_trainer_under_gevent", SAVED, marks=pytest.mark.clients),
        ("waits_for_a_child_with_no_handler", []),
        ("reads_from_a_child_with_no_handler", []),
        ("joins_children_with_no_handler", []),
        ("has_a_handler_and_runs_an_evaluation", ["-15", "saved"]),
    ],
)
def test_a_script_that_only_runs_the_trainer(launch, launcher, scenario, expected):
    if "gevent" in scenario:
        needs("gevent")
    job = launch(launcher, f"habits.{scenario}").wait_for("ready", 1)
    assert (job.end(STOPPING), told(job)) == (1, expected), job


@pytest.mark.parametrize("scenario", ["looks_at_the_process", "joins_all_threads"])
def test_a_good_job_tells_the_same(side_by_side, entry, scenario):
    ours, theirs = side_by_side(entry, f"habits.{scenario}")
    assert ours.end() == theirs.end() == 0, ours
    assert told(ours, 1) == told(theirs, 1) != []
    assert ours.err == ""


@pytest.mark.cold
@any_launcher
def test_a_ranks_variables_are_listed_in_proc(launch, launcher):
    job = launch(launcher, "habits.reads_its_listed_environment")
    assert job.end() == 0, job
    expected = ["GLOO_SOCKET_IFNAME=lo", *["RANK=1"] * (launcher in ("cli", "torchrun"))]
    assert told(job, 1) == [str(expected)]


@pytest.mark.parametrize("end", ["raise", "exit"])
def test_exit_handlers_see_the_same_last_error(side_by_side, entry, end):
    jobs = side_by_side(entry, "habits.looks_at_its_error_at_exit", nprocs=1, env={"JOB_END": end})
    assert all(job.end() for job in jobs)
    assert told(jobs[0]) == told(jobs[1]) != []


def test_under_start_a_child_is_not_signalled_and_can_serve_the_save(launch):
    job = launch("start", "habits.saves_through_a_child_with_no_handler").wait_for("ready", 1)
    assert (job.end(STOPPING), told(job)) == (1, ["saved"]), job


def test_a_wrappers_clean_up_can_collect_all_that_its_trainer_prints(launch):
    job = launch("cli", "habits.collects_the_trainers_output_in_finally").wait_for("ready", 1)
    assert (job.end(STOPPING), told(job)) == (1, [*SAVED, str(2**20)]), job


@any_launcher
@pytest.mark.parametrize(
    "scenario", ["waits_for_a_trainer_that_uploads", "saves_once_ctrl_c_has_ended_a_slow_child"]
)
def test_ctrl_c_reaches_an_awaited_child_and_spares_the_save(launch, launcher, scenario):
    job = launch(launcher, f"habits.{scenario}", nprocs=1)
    job.wait_for("ready", 1).signal_group(SIGINT)
    assert job.end(STOPPING) == 130 or launcher not in PEERS
    assert told(job) == ["saved"]


def test_a_child_that_keeps_a_rank_from_should_stop_is_ended_in_time(launch):
    job = launch("cli", "habits.cooperates_and_runs_an_evaluation", 1, ["--shutdown-timeout=20"])
    job.wait_for("ready", 1).signal(SIGTERM)
    assert (job.end(STOPPING), told(job)) == (143, ["-15", "saved"]), job


def test_a_shell_that_kills_only_its_monitor_does_not_cost_the_save(spawn):
    trainer = f"{sys.executable} {MAIN} habits.trainer"
    text = f"sleep 100 & trap 'kill $m' TERM; m=$!; {trainer} & wait $! || wait $!"
    job = spawn([*CLI, "--shutdown-timeout=20", "--no-python", "bash", "-c", text])
    job.wait_for("ready", 1).signal(SIGTERM)
    assert (job.end(STOPPING), told(job)) == (143, SAVED), job


@pytest.mark.parametrize("how", ["with_handlers", "on_a_busy_core"])
def test_the_ranks_of_a_nested_spawn_get_the_signal_once(launch, entry, how):
    job = launch(entry, f"habits.spawns_trainers_{how}").wait_for("ready", 1)
    assert (job.end(STOPPING), told(job)) == (1, SAVED), job


def test_after_a_handled_stop_even_a_thread_that_polls_has_the_grace(launch):
    job = launch("cli", "habits.has_a_thread_that_polls", env=SHORT_GRACE).wait_for("ready")
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143
    assert "ranks 0 and 1 had to be killed" in job.err


@pytest.mark.cold
def test_preloaded_ranks_list_their_variables_too(launch):
    job = launch("cli", "habits.reads_its_listed_environment", flags=["--preload=json"])
    assert job.end() == 0, job
    assert told(job, 1) == ["['GLOO_SOCKET_IFNAME=lo', 'RANK=1']"]


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_daemon_children_end_before_or_after_threads_as_under_torch(side_by_side, method):
    jobs = side_by_side("start", "habits.watches_a_daemon_child", options={"start_method": method})
    assert [job.end() for job in jobs] == [0, 0], jobs
    assert told(jobs[0]) == told(jobs[1]) != []


@any_launcher
@pytest.mark.parametrize("signum", [SIGTERM, SIGHUP])
def test_a_signal_to_a_child_that_is_only_just_forked_ends_it_alone(launch, launcher, signum):
    job = launch(launcher, "forks.signals_its_new_child", env={"JOB_SIGNAL": str(int(signum))})
    assert (job.end(), told(job)) == (0, [str(-signum)] * 2), job


@command_lines
@pytest.mark.cold
def test_what_a_handler_raises_during_a_fork_reaches_the_script(launch, launcher):
    job = launch(launcher, "forks.is_signalled_while_it_forks")
    assert (job.end(), told(job)) == (0, ["'from the handler'"] * 2), job


@any_launcher
def test_a_fork_leaves_each_threads_signal_mask_as_it_was(launch, launcher):
    expected = ["main [1]", "main's child [1]", "program []", "thread [10]", "thread's child [10]"]
    job = launch(launcher, "forks.looks_at_its_masks")
    assert (job.end(), sorted(told(job, 0))) == (0, expected), job


WRAPPERS = {
    "sequence": "{}; echo went on",
    "nested": "sh -c '{}; true'; echo went on",
    "background": "{} & wait",
    "exit trap": "trap : EXIT; {} & wait",
    "idle trap": "trap : TERM INT; {}",
    "waiting trap": "trap : TERM INT; {} & wait; wait",
    "forwarding trap": "trap 'kill $p; wait $p; exit' TERM INT; {} & p=$!; wait",
}


@pytest.mark.parametrize("launcher", [CLI, peer(TORCHRUN)], ids=["cli", "torchrun"])
@pytest.mark.parametrize("signum", [SIGTERM, SIGINT])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_trainer_behind_a_shell_gets_the_signal_once_and_the_grace(
    spawn, launcher, wrapper, signum
):
    text = WRAPPERS[wrapper].format(f"{sys.executable} {MAIN} habits.trainer")
    shell = "bash" if "trap" in wrapper else "sh"
    job = spawn([*launcher, f"--master-port={free_port()}", "--no-python", shell, "-c", text])
    job.wait_for("ready", 1).signal(signum)
    status = job.end(STOPPING)
    assert job.out == ""
    if launcher is CLI:
        assert status == 128 + signum and "left behind" not in job.err, job
    twice = ["saved after 2 signal"] if wrapper == "forwarding trap" else SAVED
    assert told(job) in (SAVED, twice), job


def test_a_trainer_saves_if_its_shell_dies_first_of_a_signal_to_every_pid(spawn):
    text = f"{sys.executable} {MAIN} habits.trainer; true"
    job = spawn([*CLI, "--no-python", "sh", "-c", text]).wait_for("ready", 1)
    job.send(SIGTERM, [each for each in job.matching("; true") if each.pid != job.pid])
    assert job.end(STOPPING) == 143
    assert told(job) == SAVED
    assert "waiting up to 30 s for pid " in job.err


@pytest.mark.parametrize(
    ("loader", "workers"),
    [
        *(("plain", method) for method in ("fork", "spawn", "forkserver")),
        ("threads", ""),
        pytest.param("monai", "", marks=pytest.mark.clients),
        pytest.param("torchdata", "fork", marks=pytest.mark.clients),
        pytest.param("torchdata", "spawn", marks=pytest.mark.clients),
    ],
)
def test_loaders_load_and_their_workers_live_until_the_save(launch, entry, loader, workers):
    if loader in ("monai", "torchdata"):
        needs(loader)
    job = launch(entry, f"loaders.{loader}", 1, env={"JOB_WORKERS": workers}).wait_for("ready", 1)
    servers = job.matching("multiprocessing.forkserver")[:1]  # the server does die of it
    job.send(SIGTERM, [each for each in job.pythons() if each not in servers])
    assert (job.end(STOPPING), told(job)) == (143, ["saved 190"]), job


def test_the_error_behind_an_exit_is_the_cause(side_by_side, entry):
    ours, theirs = side_by_side(entry, "habits.exits_after_an_error")
    assert (ours.end(), theirs.end()) == (3 if entry == "cli" else 1, 1)
    last = ours.err if entry == "cli" else ours.events("error")[0]["text"] + "\n"
    assert last.endswith("""rank == 0 or {}["the key"]\nKeyError: 'the key'\n"""), ours
    assert ours.err.count("Traceback") == 1
    rank = ours.report["ranks"][1]
    assert (rank["end"], rank["traceback"][-20:]) == ("exited", "KeyError: 'the key'\n")
    if entry == "start":
        facts = [job.events("error")[0] for job in (ours, theirs)]
        assert len({(each["kind"], each["exit_code"]) for each in facts}) == 1
        assert facts[0]["text"].startswith(facts[1]["text"])


def test_a_hook_that_prints_the_traceback_does_not_double_it(side_by_side):
    ours, theirs = side_by_side("cli", "habits.prints_in_its_hook")
    assert ours.end() == theirs.end() == 1
    assert told(ours) == told(theirs) == ["main.py"]
    assert ours.err.count("Traceback") == 1
    assert ours.err.endswith("KeyError: 'the key'\n")


@pytest.mark.parametrize("launcher", ["nccl_spawn.start", peer("mp.start_processes")])
@pytest.mark.parametrize("method", ["fork", "forkserver"])
def test_a_forked_rank_leaves_through_multiprocessing(python, launcher, method):
    job = python(f"""
        import events, multiprocessing, nccl_spawn, sys, tempfile
        import torch.distributed as dist, torch.multiprocessing as mp
        run = multiprocessing.process.BaseProcess.run
        def wrapped(self):
            try:
                run(self)
            finally:
                events.emit("wrapper")
        multiprocessing.process.BaseProcess.run = wrapped
        def work(rank, path):
            dist.init_process_group("gloo", store=dist.FileStore(path, 2), rank=rank, world_size=2)
            dist.barrier()
        if __name__ == "__main__":
            with tempfile.NamedTemporaryFile() as file:  # fails if the ranks have deleted it
                {launcher}(work, (file.name,), 2, start_method="{method}")
    """)
    assert job.end() == 0, job
    assert len(job.events("wrapper")) == 2


@pytest.mark.parametrize(
    ("starts", "named"),
    [
        ("threading.Thread", "at exit, behind thread 'saver' at events.py:"),
        ("multiprocessing.get_context('fork').Process", "at exit, behind process 'saver'"),
    ],
)
def test_the_notice_names_the_thread_or_child_that_works(cli, starts, named):
    job = cli(f"""
        import events, multiprocessing, signal, threading
        signal.signal(signal.SIGTERM, signal.SIG_IGN)  # which the child inherits
        {starts}(target=events.gate, name="saver").start()
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        events.emit("ready")
        events.idle()
    """).wait_for("ready")
    job.signal(SIGTERM)
    job.wait_for_output(named).release()
    assert job.end(STOPPING) == 143
    assert "killed" not in job.err


def test_ctrl_c_in_asyncio_run_cancels_the_task_and_is_a_plain_stop(spawn, write):
    script = write("""
        import asyncio, events, habits
        async def main():
            try:
                events.emit("ready")
                await asyncio.sleep(events.LIFE)
            except BaseException as error:
                habits.tell(type(error).__name__)
                raise
        asyncio.run(main())
    """)
    ours, theirs = (spawn([*each, "--standalone", script]) for each in (CLI, TORCHRUN))
    for job in (ours, theirs):
        job.wait_for("ready", 1).signal(SIGINT)
        job.end(STOPPING)
    assert told(ours) == told(theirs) == ["CancelledError"]
    assert ours.err == "nccl_spawn: stopped by SIGINT\n"


@pytest.mark.parametrize("way", ["uses", "subclasses"])
def test_the_wrapped_operations_behave_as_torchs_own(side_by_side, way):
    group = pytest.importorskip("torch.distributed").ProcessGroup
    if way == "subclasses" and not hasattr(group, "_set_default_backend"):
        pytest.skip("this torch cannot give a subclass a backend in that way")
    ours, theirs = side_by_side("cli", f"hangs.{way}_what_we_wrap")
    assert (ours.end(), theirs.end()) == (0, 0), (ours, theirs)
    assert told(ours) == told(theirs) != []
    assert "nccl_spawn" not in ours.err
