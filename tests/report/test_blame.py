"""The last screen names the first cause, and explains deaths."""

import re
from signal import SIGBUS, SIGKILL

import pytest

from harness import CLI, ENTRIES, STOPPING
from harness.marks import rounds

both = pytest.mark.parametrize("entry", ENTRIES)


@pytest.mark.peer
def test_control_torch_blames_a_peer(launch):
    job = launch("mp", "ddp.raises_and_lingers", 3, env={"JOB_LINGER": "10"})
    job.end()
    assert job.events("error")[0]["error_index"] != 2


@rounds(5, 50)
def test_the_rank_that_lingers_is_blamed_every_time(python, rounds):
    job = python(f"""
        import ddp, events, nccl_spawn, os
        os.environ.update(WORLD_SIZE="3", MASTER_ADDR="127.0.0.1")
        os.environ["MASTER_PORT"] = os.environ["JOB_PORT"]
        def work(rank):
            os.environ["RANK"] = str(rank)
            ddp.raises_and_lingers(rank)
        for _ in range({rounds}):
            try:
                nccl_spawn.start(work, nprocs=3, start_method="fork")
            except Exception as error:
                events.emit("blamed", facts=[error.error_index, str(error).splitlines()[-1]])
    """)
    assert job.end(300) == 0
    assert [event["facts"] for event in job.events("blamed")] == [[2, "ValueError: boom"]] * rounds


@pytest.mark.parametrize("linger", ["1", "200"], ids=["lingers", "hangs"])
def test_echoes_fold_into_one_line_above_the_cause(launch, linger):
    env = {"JOB_LINGER": linger, "NCCL_SPAWN_SHUTDOWN_TIMEOUT": "3"}
    job = launch("cli", "ddp.raises_and_lingers", 3, env=env)
    assert job.end() == 1
    assert job.err.count("Traceback") == 1, job
    assert job.err.count("lost contact with a peer") == 1, job
    assert re.search(r"rank 2 \(pid \d+\) raised ValueError\nTraceback.*boom\n$", job.err, re.S)


@pytest.mark.parametrize(("then", "tracebacks"), [("ddp.total()", 1), ("1 / 0", 2)])
def test_a_handler_that_only_loses_contact_takes_one_line_too(cli, then, tracebacks):
    job = cli(f"""
        import ddp, events, signal
        ddp.init()
        signal.signal(signal.SIGTERM, lambda *_: {then})
        events.emit("ready")
        events.wait_for("ready", 2)
        assert events.rank == 0
        events.idle()
    """)
    assert (job.end(), job.err.count("Traceback")) == (1, tracebacks), job
    assert job.err.count("rank 0 lost contact with a peer") == (tracebacks == 1), job


def test_equal_tracebacks_fold_into_one(cli):
    job = cli("""
        import events, signal
        signal.signal(signal.SIGTERM, signal.SIG_IGN)
        events.emit("ready")
        events.wait_for("ready", 2)
        {}["key"]
    """)
    assert job.end() == 1
    assert job.err.startswith("nccl_spawn: ranks 0 and 1 raised KeyError\nTraceback")
    assert job.err.count("File ") == 1


def test_an_error_in_clean_up_does_not_displace_the_cause(cli):
    job = cli("""
        import events
        if events.rank == 1:
            events.wait_for("ready")
            raise RuntimeError("Connection reset by peer")
        try:
            events.emit("ready")
            events.idle()
        finally:
            1 / 0
    """)
    assert job.end() == 1
    assert "also raised ZeroDivisionError" in job.err
    assert job.err.endswith("RuntimeError: Connection reset by peer\n")


def test_an_exception_that_was_handled_after_destroy_is_not_blamed(cli):
    job = cli("""
        import ddp, events, plain
        ddp.init()
        try:
            plain.boom()
        except ValueError:
            ddp.dist.destroy_process_group()
        with events.clean_up():
            events.emit("ready")
            events.wait_for("ready", 2)
            plain.segfault() if events.rank == 1 else events.idle()
    """)
    assert job.end() == 139
    assert job.ranks("finally") == [0]
    assert "boom" not in job.err


@both
@pytest.mark.parametrize("message", ["'x' * 10**7 + ' end'", "os.fsdecode(b'\\xff') + ' end'"])
def test_huge_and_undecodable_messages(spawn, python, write, entry, message):
    body = f"def work(rank):\n    raise ValueError({message})\n"
    head = "import nccl_spawn, os\n" + body
    if entry == "cli":
        job = spawn([*CLI, "--report=report.json", write(head + "work(0)")])
    else:
        job = python(
            head + "if __name__ == '__main__':\n    nccl_spawn.start(work, report='report.json')"
        )
    assert job.end() == 1
    assert job.err.rstrip().endswith(" end")
    assert job.report["ranks"][0]["traceback"].endswith(" end\n")
    assert len(job.err) < 20_000 or entry == "start"  # whose exception has the whole text


def test_a_rank_that_dies_while_reporting_is_still_blamed(cli):
    job = cli("""
        import events, os
        class Fatal(Exception):
            def __str__(self):
                os.kill(os.getpid(), 9)
        if events.rank == 1:
            raise Fatal
        events.idle()
    """)
    assert job.end(STOPPING) == 137
    assert re.search(r"rank 1 \(pid \d+\) ended with signal SIGKILL", job.err)


def test_the_scripts_own_excepthook_is_called(cli):
    job = cli("import sys; sys.excepthook = lambda *error: print('hooked'); 1 / 0", "--nproc=1")
    assert (job.end(), job.out) == (1, "hooked\n")


@both
@pytest.mark.parametrize(("workload", "name"), [("segfaults", "SIGSEGV"), ("aborts", "SIGABRT")])
def test_a_crash_comes_with_its_stack(launch, entry, workload, name):
    job = launch(entry, f"plain.{workload}")
    job.wait_for("ready").release()
    job.end()
    assert re.search(f"ended with signal {name}\n.*plain.py.*in {workload}", job.err, re.S)
    assert "_fails" in [frame["function"] for frame in job.report["ranks"][1]["stack"]]


def test_sigbus_comes_with_the_room_in_shared_memory(launch):
    job = launch("cli", "plain.waits").wait_for("ready")
    job.signal(SIGBUS, job.rank_pid(0))
    assert job.end() == 128 + SIGBUS
    assert re.search(r"Known: /dev/shm has [\d.]+ .iB free of .*\n  Likely: ", job.err)


@pytest.mark.cold
def test_a_sigkill_that_we_did_not_send_says_so(cli):
    job = cli(
        "import events; held = b'x' * 2**28; events.emit('began'); events.idle()", "--nproc=1"
    )
    job.wait_for("began", 1).signal(SIGKILL, job.rank_pid(0))
    assert job.end() == 137
    assert "Known: nccl_spawn did not send this SIGKILL" in job.err
    assert 256 <= int(re.search(r"peak memory was (\d+) MiB", job.err)[1]) < 400
    assert job.err.splitlines()[-1].startswith("  Likely: ")


@pytest.mark.peer
def test_control_characters_in_a_leftovers_command_line_are_escaped(cli):
    job = cli(
        r"import subprocess; subprocess.Popen(['\x1b[2J\nforged', '100'], executable='sleep')"
    )
    assert job.end() == 0
    assert r"\x1b[2J\nforged 100" in job.err
    assert "\x1b" not in job.err
