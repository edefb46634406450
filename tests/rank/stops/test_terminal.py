"""A real terminal, with an interactive shell in it."""

import sys
import time

import psutil
import pytest

from harness import CLI, ENTRIES, STARTUP, STOPPING, command

both = pytest.mark.parametrize("entry", ENTRIES)


@pytest.fixture
def debugged(terminal, write):
    def start(entry):
        script = write("""
            import events, nccl_spawn, os
            def work(rank):
                events.rank = rank
                with events.clean_up():
                    if rank == 0:
                        answer = input("your " + "name? ")
                        breakpoint()
                    events.emit("ready")
                    events.idle()
            if "RANK" in os.environ:
                work(events.rank)
            elif __name__ == "__main__":
                nccl_spawn.start(work, nprocs=2)
        """)
        terminal.run(
            [*([*CLI, "--nproc-per-node=2"] if entry == "cli" else [sys.executable]), script]
        )
        terminal.expect("your name? ")
        terminal.type("ada\n")
        terminal.expect("(Pdb) ")
        terminal.job.wait_for("ready", 1)

    return start


@both
def test_ctrl_c_in_pdb_is_pdbs_and_quitting_stops_the_job(terminal, debugged, entry):
    debugged(entry)
    terminal.type("\x03")
    terminal.expect("--KeyboardInterrupt--")
    terminal.type("answer.upper()\n")
    terminal.expect("'ADA'")
    assert not terminal.job.events("caught")
    terminal.type("quit\n" + "y\n" * (sys.version_info >= (3, 14)))
    terminal.expect_status(1, STARTUP)  # the caller imports torch for its exception
    assert terminal.job.ranks("finally") == [0, 1]


@both
def test_after_continue_ctrl_c_stops_the_job(terminal, debugged, entry):
    debugged(entry)
    terminal.type("continue\n")
    terminal.job.wait_for("ready")
    terminal.type("\x03")
    terminal.expect_status(130)
    assert terminal.job.ranks("finally") == [0, 1]


def test_the_notice_offers_a_second_ctrl_c(terminal):
    terminal.run(command("cli", "plain.blocked"))
    terminal.job.wait_for("ready")
    terminal.type("\x03")
    terminal.expect("A second Ctrl-C kills")
    terminal.type("\x03")
    terminal.expect_status(130)


@both
def test_ctrl_z_pauses_every_rank_and_every_deadline(terminal, entry):
    job = terminal.job
    terminal.run(["env", "NCCL_SPAWN_SHUTDOWN_TIMEOUT=3", *command(entry, "plain.slow_clean_up")])
    job.wait_for("ready")
    terminal.type("\x03")
    job.wait_for("cleaning")
    terminal.type("\x1a")
    ranks = [psutil.Process(job.rank_pid(rank)) for rank in (0, 1)]
    job.until(lambda: all(rank.status() == psutil.STATUS_STOPPED for rank in ranks), "the pause")
    job.release()
    time.sleep(3.5)  # the length of the pause is the input here
    assert not job.events("finally")
    terminal.type("fg\n")
    job.wait_for("finally")
    terminal.expect_status(130)


@both
@pytest.mark.parametrize("paused", [False, True])
def test_closing_the_terminal_stops_the_job(terminal, entry, paused):
    job = terminal.job
    terminal.run(["env", "NCCL_SPAWN_SHUTDOWN_TIMEOUT=8", *command(entry, "plain.has_children")])
    job.wait_for("ready")
    if paused:
        terminal.type("\x1a")
        job.until(lambda: psutil.Process(job.rank_pid(0)).status() == "stopped", "the pause")
    terminal.close()
    job.end(STOPPING)
    assert job.ranks("finally") == [0, 1]


@both
def test_under_nohup_it_does_not(terminal, entry):
    job = terminal.job
    terminal.run(["nohup", *command(entry, "plain.waits")])
    job.wait_for("ready")
    terminal.close()
    job.until(lambda: job.status is not None, "the shell's exit")
    job.release()
    job.end(STOPPING)
    assert job.ranks("returned") == [0, 1]


def test_a_background_job_takes_no_input_from_the_shell(terminal, write):
    terminal.run([*CLI, write("import sys; print('read', repr(sys.stdin.read()))")], " &")
    terminal.expect("read ''")


@pytest.mark.parametrize("no_color", ["", "1"])
def test_colour_only_on_a_terminal_and_unless_declined(terminal, write, no_color):
    terminal.run(["env", f"NO_COLOR={no_color}", *CLI, write("1 / 0")])
    terminal.expect("division by zero")
    assert ("\x1b[1;31m" in terminal.screen) == (not no_color)
