"""Scripts and machines that do what few do."""

import sys
import time
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM

import pytest

from harness import CLI, ENTRIES, STOPPING, command

CLOSES = """
    import events, nccl_spawn, os, signal, sys
    def work(rank):
        os.closerange(3, int(sys.argv[1]))
        signal.signal(signal.SIGALRM, lambda *_: None)
        files = [open(f"data{number}", "wb", buffering=0) for number in range(12)]
        with events.clean_up():
            events.emit("ready")
            events.wait(lambda: signal.raise_signal(signal.SIGALRM) or os.path.exists("done"))
        return 42
    if "RANK" in os.environ:
        work(0)
    else:
        try:
            events.emit("result", value=nccl_spawn.run(work))
        except Exception as error:
            events.emit("result", value=str(error))
"""


@pytest.mark.parametrize("highest", [1024, 1 << 16])
def test_a_rank_that_closes_descriptors_loses_no_data_and_no_result_unseen(spawn, write, highest):
    job = spawn([sys.executable, write(CLOSES), highest]).wait_for("ready", 1)
    (job.folder / "done").touch()
    assert job.end() == 0, job
    assert {path.read_bytes() for path in job.folder.glob("data*")} == {b""}
    [result] = [event["value"] for event in job.events("result")]
    assert result == [42] if highest == 1024 else "no result" in result


@pytest.mark.parametrize("highest", [1024, 1 << 16])
def test_such_a_rank_can_still_be_stopped(spawn, write, highest):
    job = spawn([*CLI, write(CLOSES), highest]).wait_for("ready", 1)
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143
    assert job.ranks("finally") == [0]
    assert {path.read_bytes() for path in job.folder.glob("data*")} == {b""}


@pytest.mark.parametrize("error", ["RuntimeError('Connection closed by peer')", "ValueError()"])
def test_ctrl_c_in_a_handler_that_destroys_the_group_is_not_lost(cli, error):
    job = cli(
        f"""
        import ddp, events, signal
        ddp.init()
        group = ddp.dist.new_group()
        with events.clean_up():
            try:
                raise {error}
            except Exception:
                ddp.dist.destroy_process_group(group)
                events.emit("ready")
                signal.raise_signal(signal.SIGINT)
                ddp.dist.destroy_process_group()
                events.emit("handled")
            events.idle()
        """,
        "--nproc=1",
    ).wait_for("ready", 1)
    assert job.end(STOPPING) == 128 + SIGINT
    assert [event["name"] for event in job.events()] == ["ready", "handled", "caught", "finally"]


def test_nor_in_one_that_goes_on_working_for_good(cli):
    job = cli(
        """
        import ddp, events
        ddp.init()
        with events.clean_up():
            try:
                next(iter(()))
            except StopIteration:
                ddp.dist.destroy_process_group()
                events.emit("ready")
                events.idle()
        """,
        "--nproc=1",
        "--shutdown-timeout=9",
    ).wait_for("ready", 1)
    job.signal(SIGINT)
    assert job.end(STOPPING) == 130, job
    assert job.ranks("finally") == [0]
    assert "rank 0 was interrupted while it handled StopIteration" in job.err


@pytest.mark.parametrize("first", ["SIGTERM", "SIGUSR1"], ids=["alone", "in a handler"])
def test_a_signal_that_lands_as_a_lock_is_taken_does_not_leave_it_held(cli, first):
    job = cli(
        f"""
        import events, signal, sys, threading
        condition, main = threading.Condition(threading.Lock()), threading.get_ident()
        signal.signal(signal.SIGUSR1, lambda *_: signal.raise_signal(signal.SIGTERM))
        def hand_over():
            events.wait(lambda: sys._current_frames()[main].f_locals.get("self") is condition)
            signal.raise_signal(signal.{first})  # on this thread, so the main one sleeps on
            condition.release()
        condition.acquire()
        threading.Thread(target=hand_over).start()
        try:
            with condition:
                events.idle()
        finally:
            events.emit("finally", free=condition.acquire(blocking=False))
        """,
        "--nproc=1",
    ).wait_for("finally", 1)
    assert job.end(STOPPING) == 143
    assert job.events("finally")[0]["free"]


def test_a_stop_does_not_cut_the_exit_handlers_of_a_rank_that_has_failed(cli):
    job = cli(
        """
        import atexit, events, signal
        atexit.register(lambda: (signal.raise_signal(signal.SIGTERM), events.emit("handled")))
        raise ValueError("boom")
        """,
        "--nproc=1",
    )
    assert job.end() == 1
    assert job.ranks("handled") == [0]
    assert "Exception ignored" not in job.err


def test_a_signal_just_after_the_supervisors_death_prints_no_error(cli):
    job = cli(
        """
        import ctypes, events
        with events.clean_up():  # the GIL is held, so the watchdog cannot act first
            wait = b"echo holding; timeout 60 sh -c 'until test -e go; do sleep 0.01; done'"
            ctypes.PyDLL(None).system(wait)
            events.idle()
        """,
        "--nproc=1",
    ).wait_for_output("holding")
    rank = job.matching("nccl_spawn rank")
    job.signal(SIGKILL)
    job.until(lambda: job.status is not None, "the launcher's death")
    job.send(SIGTERM, rank)
    (job.folder / "go").touch()
    job.end(STOPPING)
    assert (job.ranks("finally"), job.err) == ([0], "")


def test_destroying_groups_one_by_one_takes_work_in_proportion(cli):
    job = cli(
        """
        import cProfile, events, pstats, torch.distributed as dist
        from torch.testing._internal.distributed.fake_pg import FakeStore
        dist.init_process_group("fake", rank=0, world_size=2, store=FakeStore())
        for count in (50, 400):
            groups = [dist.new_group() for _ in range(count)]
            with cProfile.Profile() as profile:
                for group in groups:
                    dist.destroy_process_group(group)
            events.emit("calls", each=pstats.Stats(profile).total_calls / count)
        """,
        "--nproc=1",
    )
    assert job.end() == 0, job
    few, many = (event["each"] for event in job.events("calls"))
    assert many < 1.5 * few


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_grace_does_not_run_out_while_the_machine_is_frozen(launch, entry):
    job = launch(entry, "plain.slow_clean_up", env={"NCCL_SPAWN_SHUTDOWN_TIMEOUT": "6"})
    job.wait_for("ready").signal(SIGTERM)
    everyone = job.wait_for("cleaning").processes()
    job.send(SIGSTOP, everyone)
    time.sleep(7)  # the freeze itself
    job.send(SIGCONT, everyone)
    job.wait_for_output("waiting up to 6 s").release()
    assert job.end(STOPPING) == 143
    assert job.ranks("finally") == [0, 1]
    assert "killed" not in job.err


@pytest.mark.parametrize("entry", ENTRIES)
def test_escape_characters_in_an_exception_stay_text(spawn, write, entry):
    script = write(r"""
        import nccl_spawn, os
        def work(rank):
            raise ValueError("a\x1b[2Jb\rc\x9bd\u202ee\n\tcafé")
        if __name__ == "__main__":
            work(0) if "RANK" in os.environ else nccl_spawn.start(work)
    """)
    job = spawn([*CLI, script] if entry == "cli" else [sys.executable, script])
    assert job.end() == 1
    assert "ValueError: a\\x1b[2Jb\\rc\\x9bd\\u202ee\n\tcafé" in job.err


@pytest.mark.parametrize("entry", [*ENTRIES, "run"])
def test_a_deleted_working_folder_is_one_clear_error(spawn, entry):
    vanish = ["sh", "-c", 'mkdir gone; cd gone; rmdir ../gone; exec "$@"', "sh"]
    job = spawn([*vanish, *command(entry, "plain.returns")])
    assert job.end() == (2 if entry == "cli" else 1)
    text = job.err + "".join(event["text"] for event in job.events("error"))
    assert "the working folder has been deleted" in text, job
    assert "Traceback" not in text


@pytest.mark.parametrize("entry", ENTRIES)
def test_huge_times_mean_for_ever(launch, entry):
    names = ["TIMEOUT", "SHUTDOWN_TIMEOUT", "ABORT_AFTER"]
    env = {f"NCCL_SPAWN_{name}": "1e300" for name in names}
    job = launch(entry, "ddp.shuts_down", env=env)
    assert (job.end(), job.err) == (0, ""), job


@pytest.mark.cold
def test_a_stop_in_code_that_a_library_has_generated_is_no_error(spawn, write):
    script = """
        import time
        exec("print('ready', flush=True)\\nfor _ in range(6000): time.sleep(0.01)")
    """
    job = spawn([*CLI, write(script, "site-packages/tool.py")]).wait_for_output("ready")
    job.signal(SIGTERM)
    assert (job.end(STOPPING), job.err) == (143, "nccl_spawn: stopped by SIGTERM\n"), job


def test_a_handler_that_exits_while_we_end_the_rank_does_not_hide_its_error(cli):
    """As when ranks fail together, and the first one's stop reaches the second."""
    job = cli(
        """
        import signal, sys, events
        signal.signal(signal.SIGTERM, lambda *_: (events.emit("handled"), sys.exit()))
        def at_the_moment(frame, event, _):
            if frame.f_code.co_name == "_report":
                sys.setprofile(None)
                signal.raise_signal(signal.SIGTERM)
        sys.setprofile(at_the_moment)
        raise KeyError("the cause")
    """,
        "--nproc-per-node=1",
    )
    assert (job.end(), job.ranks("handled")) == (1, [0]), job
    assert "KeyError: 'the cause'" in job.err, job


def test_a_model_that_outlives_its_group_does_not_hang_a_stop(cli):
    """DDP would end the group holding the GIL, which Gloo's unfinished operation needs."""
    job = cli("""
        import events, torch, torch.distributed as dist
        def train():
            dist.init_process_group("gloo")
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            try:
                events.rank or dist.all_reduce(torch.ones(1), async_op=True)
                events.emit("ready")
                events.idle()
            except KeyboardInterrupt:
                events.rank and events.wait_for("destroyed")
            dist.destroy_process_group()
            events.emit("destroyed")
        train()
        events.emit("returned")
    """)
    job.wait_for("ready").signal_group(SIGINT)
    assert (job.end(STOPPING), job.ranks("returned")) == (130, [0, 1]), job
