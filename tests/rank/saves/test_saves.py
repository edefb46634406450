"""A stop loses no good checkpoint. On Gloo; test_aborts.py and test_gpu.py have NCCL."""

import os
import pty
import re
import shlex
from signal import SIGHUP, SIGINT, SIGTERM

import pytest

from harness import CLI, ENTRIES, STOPPING, checkpoints, command
from harness.faults import ctrl_c, release, sigterm
from harness.marks import ONE_ENTRY, TORCH, peer

needs_dcp = pytest.mark.skipif(TORCH < (2, 3), reason="needs async_save")
both = pytest.mark.parametrize("entry", ENTRIES)


def in_flight(job):
    return job.wait_for("ready").wait_for("writing")


def forced(job):
    return re.findall(r"^nccl_spawn: (rank \d: (?:cut|aborted) .*)", job.err, re.M)


@needs_dcp
@pytest.mark.parametrize(
    ("entry", "stop", "how"),
    [
        ("cli", ctrl_c, "awaited"),
        ("cli", sigterm, "forgotten"),
        ("cli", release, "forgotten"),
        ("start", ctrl_c, "forgotten"),
        ("start", release, "awaited"),
    ],
)
def test_an_async_save_outlasts_the_cut_of_the_steps_group(launch, entry, stop, how):
    job = in_flight(launch(entry, "saves.async_save_beside_a_step", env={"JOB_HOW": how}))
    stop(job)
    assert job.end(STOPPING) != 0
    checkpoints.assert_complete(job)
    assert job.ranks("finally") == [0, 1], job


@needs_dcp
def test_an_async_save_outlasts_a_stuck_backward(launch):
    job = in_flight(launch("cli", "saves.async_save_beside_a_backward"))
    ctrl_c(job)
    assert job.end(STOPPING) == 130
    checkpoints.assert_complete(job)


@pytest.mark.skipif(TORCH < (2, 7), reason="needs async_save's executors")
def test_an_async_save_does_not_begin_after_its_groups_have_gone(launch):
    job = launch("cli", "saves.async_save_on_a_thread_that_is_slow_to_start")
    ctrl_c(job.wait_for("starting"))
    assert job.end(STOPPING) == 130
    checkpoints.assert_complete(job)


def test_a_cut_says_which_rank_which_group_and_why(launch):
    job = launch("cli", "ddp.deadlocks").wait_for_output("deadlock")
    ctrl_c(job)
    assert job.end(STOPPING) == 130
    line = r"rank \d: cut Gloo group 0 \(the default\), since it waits for peers that cannot move"
    assert re.match(line, forced(job)[0]), job


@pytest.mark.parametrize(
    "how", ["cleans up", "cleans up, async", "has a handler", "has a handler, in DDP"]
)
@pytest.mark.parametrize("launcher", [*ONE_ENTRY, peer("torchrun")])
def test_a_rank_is_not_cut_off_from_a_peer_that_is_still_to_come(launch, launcher, how):
    job = launch(launcher, "own_saves.late_to_the_call", env={"JOB_HOW": how})
    ctrl_c(job.wait_for("ready").wait_for("blocked", 1))
    release(job)
    job.end(STOPPING)
    assert [event["total"] for event in job.events("saved")] == [2, 2], job
    assert not forced(job)


@pytest.mark.parametrize("how", ["new group", "thread"])
def test_it_is_freed_if_that_peer_waits_for_it_in_turn(launch, how):
    env = {"JOB_HOW": how, "NCCL_SPAWN_SHUTDOWN_TIMEOUT": "150"}
    job = launch("cli", "own_saves.needs_the_rank_at_the_barrier", env=env)
    ctrl_c(job.wait_for("ready", 1).wait_for("blocked", 1))
    assert job.end(STOPPING) == 130
    assert job.ranks("saved") == [0, 1], job


@pytest.mark.parametrize("how", ["interrupted", "own exit", "one has returned"])
@pytest.mark.parametrize("launcher", ["cli", peer("torchrun")])
def test_exit_handlers_may_save_together(launch, launcher, how):
    job = launch(launcher, "own_saves.saves_at_exit", env={"JOB_HOW": how}).wait_for("ready")
    ctrl_c(job.wait_for("blocked", 1) if how == "one has returned" else job)
    job.end(STOPPING)
    assert [event["total"] for event in job.events("saved")] == [2, 2], job
    assert not forced(job)


def test_exit_handlers_that_wait_for_each_other_are_freed(launch):
    job = launch("cli", "own_saves.deadlocks_at_exit", env={"NCCL_SPAWN_SHUTDOWN_TIMEOUT": "150"})
    ctrl_c(job.wait_for("ready", 1).wait_for("blocked", 1))
    assert job.end(STOPPING) == 130
    assert "had to be killed" not in job.err


@pytest.mark.parametrize("launcher", ["cli", peer("torchrun")])
def test_the_store_stays_for_a_peer_that_cleans_up(launch, launcher):
    job = launch(launcher, "own_saves.saves_through_the_store").wait_for("ready")
    ctrl_c(job)
    job.end(STOPPING)
    assert [event["step"] for event in job.events("saved")] == [7, 7], job


def test_it_goes_if_that_peer_only_waits_there_for_its_host(launch):
    env = {"NCCL_SPAWN_SHUTDOWN_TIMEOUT": "150"}
    job = launch("cli", "own_saves.fails_before_a_new_group", env=env)
    assert job.end(60) == 1
    assert job.ranks("finally") == [0, 1], job


def test_a_thread_of_the_scripts_own_keeps_its_group(launch):
    job = in_flight(launch("cli", "own_saves.own_thread_beside_a_step"))
    ctrl_c(job)
    assert job.end(STOPPING) == 130
    assert job.ranks("saved") == job.ranks("finally") == [0, 1], job


def test_a_rank_whose_thread_uses_a_group_has_not_left_it(launch):
    job = launch("cli", "own_saves.thread_outlives_its_function").wait_for("ready")
    sigterm(job.wait_for("returned", 1))
    assert job.end(STOPPING) == 143
    assert (job.ranks("saved"), forced(job)) == ([0], []), job


def test_a_sleeping_rank_that_has_missed_a_nudge_is_not_blocked(launch):
    job = launch("cli", "own_saves.misses_a_nudge").wait_for("ready")
    release(job)
    assert job.end(STOPPING) == 139
    assert [event["aborted"] for event in job.events("woke")] == [False], job


@needs_dcp
@both
def test_the_stop_waits_for_a_save_that_all_ranks_have_entered(launch, entry):
    job = launch(entry, "saves.sync_save").wait_for("writing")
    sigterm(job)
    assert job.end(STOPPING) == 143
    checkpoints.assert_complete(job)
    assert [event["kind"] for event in job.events("caught")] == ["SystemExit"] * 2


@needs_dcp
def test_a_save_that_outlasts_the_grace_is_interrupted(launch):
    env = {"JOB_WRITE_TAKES": "200", "NCCL_SPAWN_SHUTDOWN_TIMEOUT": "10"}
    job = launch("cli", "saves.sync_save", env=env).wait_for("writing")
    ctrl_c(job)
    assert job.end(STOPPING) == 130
    assert 1 in job.ranks("caught") or "CheckpointException" in job.err, job
    assert checkpoints.load(job.folder / "checkpoint") is None


@needs_dcp
def test_a_save_is_not_completed_with_a_part_of_another(launch):
    job = launch("cli", "saves.sync_save_that_a_peer_never_enters").wait_for("ready")
    ctrl_c(job)
    assert job.end() == 130
    assert checkpoints.load(job.folder / "checkpoint") is None


@needs_dcp
def test_a_dead_rank_strands_nobody_in_a_group_that_it_was_not_in(launch):
    job = launch("cli", "saves.survivors_save_together", 3).wait_for("writing")
    assert job.end(STOPPING) == 139
    checkpoints.assert_complete(job)


def test_a_rank_that_waits_for_a_peers_save_is_left_alone_until_late(launch):
    env = {"JOB_WRITE_TAKES": "9.3", "NCCL_SPAWN_SHUTDOWN_TIMEOUT": "12"}
    job = launch("cli", "own_saves.saves_until_late_in_the_grace", env=env).wait_for("ready")
    sigterm(job)
    assert job.end(STOPPING) == 143
    assert [event["total"] for event in job.events("saved")] == [2, 2], job


@pytest.mark.parametrize("launcher", ["cli", peer("torchrun")])
@pytest.mark.parametrize("how", ["all_reduce", "backward"])
def test_ctrl_c_is_not_hidden_by_the_error_of_a_peer_that_it_has_ended(launch, launcher, how):
    if how == "backward" and TORCH < (2, 13):
        pytest.skip("depends on torch running Python as the error leaves its backward")
    job = launch(
        launcher, "own_saves.saves_on_ctrl_c_after_its_peer_has_left", env={"JOB_HOW": how}
    )
    ctrl_c(job.wait_for("ready"))
    job.end(STOPPING)
    assert job.ranks("saved") == [0, 1], job


@pytest.mark.parametrize("how", ["main thread", "native thread"])
def test_a_rank_that_computes_is_not_blocked_and_neither_is_its_peer(launch, how):
    job = launch("cli", "own_saves.computes_while_its_peer_waits", env={"JOB_HOW": how})
    ctrl_c(job.wait_for("ready"))
    assert job.end(STOPPING) == 130
    assert ([event["total"] for event in job.events("saved")], forced(job)) == ([2, 2], []), job


def test_a_rank_that_computes_with_no_group_is_not_killed_early(launch):
    job = launch("cli", "own_saves.computes_alone", nprocs=1)
    ctrl_c(job.wait_for("ready", 1))
    assert job.end(STOPPING) == 130
    assert job.ranks("finally") == [0], job


def test_a_busy_python_thread_does_not_hide_a_deadlock(launch):
    env = {"NCCL_SPAWN_SHUTDOWN_TIMEOUT": "150"}
    job = launch("cli", "own_saves.deadlocks_beside_a_busy_thread", env=env)
    ctrl_c(job.wait_for("ready"))
    assert job.end(STOPPING) == 130
    assert job.ranks("finally") == [0, 1], job


def until_both_step(job):
    job.until(lambda: set(job.ranks("ready")) == {0, 1}, "a step of each rank")


@both
def test_ctrl_c_on_a_pipeline_does_not_cost_the_save(spawn, entry):
    line = shlex.join(command(entry, "plain.prints_before_its_save"))
    job = spawn(["bash", "-c", f"{line} 2>&1 | tee log"])
    until_both_step(job)
    job.signal_group(SIGINT)
    job.end(STOPPING)
    assert job.ranks("saved") == [0, 1], job


@both
def test_a_closed_terminal_does_not_cost_the_save(launch, entry):
    window, inside = pty.openpty()
    job = launch(entry, "plain.prints_before_its_save", terminal=inside)
    os.close(inside)
    until_both_step(job)
    os.close(window)
    assert job.end(STOPPING) == 128 + SIGHUP
    assert job.ranks("saved") == [0, 1], job


@pytest.mark.parametrize("launcher", ["cli", peer("torchrun")])
def test_with_no_stop_a_broken_pipe_still_raises(launch, launcher):
    reader, writer = os.pipe()
    job = launch(launcher, "plain.prints_before_its_save", stdout=writer)
    os.close(writer)
    until_both_step(job)
    os.close(reader)
    assert job.end(STOPPING) == 1
    assert "BrokenPipeError" in job.err


def assert_saves_with_its_reader_gone(spawn, script):
    reader, writer = os.pipe()
    job = spawn([*CLI, script], stdout=writer).wait_for("ready", 1)
    os.close(writer), os.close(reader)
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143
    assert job.ranks("saved") == [0], job


def test_native_writes_and_children_are_covered_too(spawn, write):
    script = write("""
        import events, nccl_spawn, os, stat, subprocess
        nccl_spawn.should_stop()
        events.emit("ready")
        events.wait(nccl_spawn.should_stop)
        events.wait(lambda: not stat.S_ISFIFO(os.fstat(1).st_mode), 10)
        subprocess.run(["echo", "saving"], check=True)
        events.emit("saved")
    """)
    assert_saves_with_its_reader_gone(spawn, script)


def test_a_stream_that_the_script_has_opened_again_is_covered_too(spawn, write):
    script = write("""
        import events, os
        out = os.fdopen(os.dup(1), "w", 1)
        try:
            events.emit("ready")
            events.idle()
        finally:
            print("saving", file=out)
            events.emit("saved")
    """)
    assert_saves_with_its_reader_gone(spawn, script)


def test_an_exception_from_a_handler_makes_no_line_appear_twice(spawn, write):
    script = write("""
        import io, signal, sys
        def interrupt(*_):
            raise TimeoutError
        signal.signal(signal.SIGALRM, interrupt)
        out, number = io.BufferedWriter(getattr(sys.stdout.buffer, "raw", sys.stdout.buffer)), 0
        for _ in range(300):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0005)
                for _ in range(100_000):
                    number += 1
                    out.write(b"%d\\n" % number)
                    out.flush()
            except TimeoutError:
                out.flush()
        out.detach()
    """)
    job = spawn(["bash", "-c", f"{shlex.join([*CLI, str(script)])} | cat"])
    assert job.end() == 0
    lines = job.out.split()
    assert len(lines) == len(set(lines)) > 300, job.err


@pytest.mark.cold
def test_a_stop_that_waited_for_a_step_keeps_no_file_of_the_scripts_open(cli):
    script = """
        import events, torch

        class Slow(torch.optim.SGD):
            def step(self):
                events.emit("ready")
                events.gate()

        def main():
            log = open("log", "w")
            log.write("kept")
            Slow([torch.ones(1)]).step()
            events.idle()

        main()
    """
    job = cli(script, "--nproc-per-node=1").wait_for("ready", 1)
    job.signal(SIGTERM)
    job.wait_for_output("in optimizer.step()")
    job.release()
    assert (job.end(), (job.folder / "log").read_text()) == (143, "kept"), job
