"""`nccl-jobs`. Other tests' jobs run too, so each names its own, or has a user to itself."""

import json
import os
import re
import shlex
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path
from signal import SIGCONT, SIGKILL, SIGSTOP

import psutil
import pytest

from harness import CLI, ENTRIES, JOBS, MAIN, ROOT, STARTUP, STOPPING, command, is_alive, until

DOCUMENTED = set(re.findall(r"`(\w+)`", (ROOT / "docs/jobs.md").read_text()))
SEVERAL = """
    import events, nccl_spawn, os, plain, time
    def work(rank, number):
        events.rank = number
        plain.waits(rank)
    if __name__ == "__main__":
        jobs = [nccl_spawn.start(work, (number,), join=False) for number in (1, 2)]
        if os.fork() == 0:  # it holds their sockets too
            events.gate()
            os._exit(0)
        try:
            jobs[0].join()
        except Exception as error:
            events.emit("error", text=str(error))
        while not jobs[1].join():
            pass
"""


def run(*words, prefix=(), program=JOBS, **options):
    argv = [*prefix, *program, *map(str, words)]
    return subprocess.run(argv, capture_output=True, text=True, timeout=STARTUP, **options)


def data(*words, **options):
    done = run(*words, "--json", **options)
    assert done.returncode == 0, done
    return json.loads(done.stdout)


def entries(job, **options):
    return [each for each in data(**options) if each["pid"] == job.pid]


def listed_as(job, state, count=1, **options):
    def look():
        found = [each for each in entries(job, **options) if each["state"] == state]
        return len(found) == count and found

    return job.until(look, f"the state {state!r}")[0]


def shown(job, *words):
    """A busy machine can keep a launcher or a rank from answering in time."""

    def look():
        found = data("show", job.pid, *words)
        return found["picture"] and all(rank["stack"] for rank in found["ranks"]) and found

    return job.until(look, "a whole picture")


def address(job):
    names = re.findall(rf"@(nccl_spawn/{job.pid}/\S+)", Path("/proc/net/unix").read_text())
    return "\0" + names[0]


@pytest.fixture
def user(tmp_path):
    """The start of a command that runs as a new user, who may still use our Python and folders."""
    if os.geteuid() != 0 or not shutil.which("setpriv"):
        pytest.skip("needs root and setpriv")
    uid, caps = 100_000 + int.from_bytes(os.urandom(3), "big"), "+dac_override"
    ids = [f"--reuid={uid}", f"--regid={uid}", "--clear-groups"]
    ids.append("--securebits=+no_setuid_fixup")  # or access() would not use the capability
    return ["setpriv", *ids, f"--inh-caps={caps}", f"--ambient-caps={caps}"]


@pytest.mark.parametrize("entry", [*ENTRIES, "run"])
def test_a_job_is_listed_shown_and_stopped(launch, entry):
    job = launch(entry, "plain.has_children").wait_for("ready")
    found = listed_as(job, "starting")
    assert (found["nprocs"], found["restarts"], found["gpus"]) == (2, 0, [])
    assert "main.py plain.has_children" in found["command"]
    close = shown(job)
    assert [rank["pid"] for rank in close["ranks"]] == [job.rank_pid(0), job.rank_pid(1)]
    assert all(rank["memory"] > 10**6 and "events.py" in rank["where"] for rank in close["ranks"])
    assert close["output"] == str(job.folder / "err") and job.err == ""
    members = job.matching("sleep") + job.matching("nccl_spawn rank")

    ending = data("stop", job.pid)
    assert not any(map(is_alive, members)) and job.ranks("finally") == [0, 1]
    assert ending["exit_status"] == job.report["exit_status"] == 143
    assert {*found, *close, *close["ranks"][0], *ending} <= DOCUMENTED
    assert job.end(STOPPING) == (143 if entry == "cli" else 1)
    assert "stopped by SIGTERM, from nccl-jobs" in job.err
    assert not entries(job)


def test_a_job_that_moves_has_a_rate_and_is_not_disturbed(launch, backend):
    job = launch("cli", "hangs.short_steps", flags=["--log-dir=logs"], env=backend)
    job.wait_for("ready").until(
        lambda: 1 < (listed_as(job, "moving")["operations_per_second"]) < 60, "a rate"
    )
    assert Path(shown(job)["log_folder"]).parent == job.folder / "logs"
    assert job.status is None and "nccl_spawn" not in job.err


def test_a_deadlock_is_listed_and_shown_with_its_waits(launch, backend):
    job = launch("cli", "hangs.all_receive", env=backend).wait_for_output("deadlock")
    listed_as(job, "deadlocked")
    close = shown(job)
    assert close["picture"].startswith("deadlock: ranks 0 and 1 wait for each other\n")
    assert [(each["ranks"], each["awaited"]) for each in close["waits"]] == [([0], [1]), ([1], [0])]
    assert run("stop", job.pid).returncode == 0
    assert job.ranks("finally") == [0, 1] and job.err.count("deadlock") == 1


def test_a_stall_is_listed_and_shows_the_rank_that_holds_the_gil(launch):
    job = launch("cli", "hangs.holds_the_gil_for_good").wait_for("ready", 1)
    assert listed_as(job, "stalled")["idle"] >= 10
    assert shown(job)["ranks"][1]["stack"][-1]["function"] == "block_in_native_code"
    assert re.search(rf"^{job.pid} .* stalled for \w+s ", run().stdout, re.M)


def test_watching_signals_no_rank_and_ends_with_the_job(launch, spawn):
    job = launch("cli", "plain.holds_gil").wait_for("ready")
    watcher = spawn([*JOBS, "show", job.pid, "--watch", "--json"])
    watcher.until(lambda: watcher.out.count("the GIL is held") >= 2, "two pictures")
    assert json.loads(watcher.out.splitlines()[0])["ranks"][1]["stack"] == []
    assert run("stop", job.pid, "--kill").returncode == 0
    assert watcher.end() == 0


def test_show_has_the_ranks_of_every_node_and_stop_ends_them_all(node):
    jobs = [node(number, "static", "plain.waits") for number in range(2)]
    jobs[0].wait_for("ready")
    jobs[1].until(lambda: len(shown(jobs[1])["ranks"]) == 2, "the other node's part")
    assert [rank["pid"] for rank in shown(jobs[1])["ranks"]][-1] == jobs[1].rank_pid(1)
    assert run("stop", jobs[1].pid).returncode == 0
    assert [job.end(STOPPING) for job in jobs] == [143, 143]


def test_a_node_that_waits_for_the_others_can_be_stopped(node):
    job = node(0, "static", "plain.waits")
    listed_as(job, "starting")
    assert "no picture: it has no ranks yet" in run("show", job.pid).stdout
    assert data("stop", job.pid)["exit_status"] == job.end(STOPPING) == 143


def test_a_stop_shows_its_progress_and_kill_skips_the_grace(launch, spawn):
    job = launch("cli", "plain.slow_clean_up", flags=["--shutdown-timeout=200", "--max-restarts=1"])
    job.wait_for("ready")
    stopper = spawn([*JOBS, "stop", job.pid]).wait_for_output("waiting for ranks 0 and 1")
    listed_as(job.wait_for("cleaning"), "stopping")
    assert stopper.status is None
    assert run("stop", job.pid, "--kill").returncode == 0
    assert (job.end(STOPPING), stopper.end(STOPPING)) == (143, 0)
    assert not job.events("finally") and len(job.events("began")) == 2


def test_kill_begins_no_clean_up_on_any_node_since_it_would_cut_a_save(node):
    jobs = [node(number, "static", "plain.has_children") for number in range(2)]
    jobs[0].wait_for("ready")
    assert data("stop", jobs[1].pid, "--kill")["exit_status"] == 137
    assert not jobs[0].matching("nccl_spawn rank")
    assert [job.end(STOPPING) for job in jobs] == [137, 137]
    assert not jobs[0].events("caught")
    assert "stopped by SIGKILL, from nccl-jobs on node 1" in jobs[0].err
    assert "left behind" not in jobs[1].err


def test_a_node_that_does_not_answer_is_named(node):
    jobs = [node(number, "static", "plain.waits") for number in range(2)]
    jobs[0].wait_for("ready")
    jobs[1].signal(SIGSTOP)
    assert "node 1 has not answered" in shown(jobs[0])["picture"]
    done = run("stop", jobs[0].pid)
    assert done.returncode == 1 and "its ranks may live on" in done.stderr
    assert "is gone" not in done.stderr


def test_with_a_silent_launcher_a_trainer_below_a_shell_keeps_its_grace(spawn):
    trainer = shlex.join([sys.executable, str(MAIN), "plain.counts_signals"])
    job = spawn([*CLI, "--no-python", "--shutdown-timeout=200", "sh", "-c", f"{trainer}; true"])
    job.wait_for("ready", 1)
    holds = f"import ctypes, plain; ctypes.CDLL(None).ptrace(16, {job.pid}, 0, 0); plain.waits(0)"
    spawn([sys.executable, "-c", holds]).wait_for("ready", 1)  # as a debugger attaches
    if "TracerPid:\t0\n" in Path(f"/proc/{job.pid}/status").read_text():
        pytest.skip("may not trace another process")
    stopper = spawn([*JOBS, "stop", job.pid])
    job.until(lambda: job.events("signal"), "the trainer's signal", 100)
    job.release()
    assert stopper.end() == 0 and job.events("returned")


def test_a_caller_keeps_its_other_jobs(python):
    job = python(SEVERAL).wait_for("ready")
    listed_as(job, "starting", 2)
    refused = run("stop", job.pid)
    assert refused.returncode == 2 and f"{job.pid}.1, {job.pid}.2" in refused.stderr
    assert run("stop", f"{job.pid}.1").returncode == 0
    job.wait_for("error", 1)
    assert job.ranks("finally") == [1]
    assert [each["id"] for each in entries(job)] == [f"{job.pid}.2"]
    job.release()
    assert job.end() == 0 and job.ranks("finally") == [1, 2]


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("everything", [False, True])
def test_a_paused_job_is_listed_and_stops_cleanly(launch, entry, everything):
    job = launch(entry, "plain.has_children").wait_for("ready")
    callers = job.matching("resource_tracker")
    job.send(SIGSTOP, set(job.processes()) - set(callers)) if everything else job.signal(SIGSTOP)
    assert listed_as(job, "paused")["nprocs"] == 2
    assert job.rank_pid(0) in [each["pid"] for each in data("show", job.pid)["processes"]]
    assert run("stop", job.pid).returncode == 0
    assert job.ranks("finally") == [0, 1]
    job.end(STOPPING)


@pytest.mark.cold
def test_a_job_whose_launcher_is_dead_is_stopped_even_if_its_guardian_is_paused(launch):
    job = launch("cli", "plain.has_children").wait_for("ready")
    job.send(SIGSTOP, job.matching("guardian-of-job"))
    job.signal(SIGKILL)
    listed_as(job, "stopping")
    assert run("stop", job.pid).returncode == 0
    assert not job.processes() and not entries(job)


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.cold
def test_a_killed_launcher_leaves_no_entry_and_no_file(launch, tmp_path, entry):
    (folder := tmp_path / "tmp").mkdir()
    env = dict.fromkeys(["TMPDIR", "HOME", "XDG_RUNTIME_DIR"], str(folder))
    job = launch(entry, "plain.waits", options={"start_method": "fork"}, env=env).wait_for("ready")
    assert entries(job)
    job.signal(SIGKILL)
    job.end(STOPPING)
    assert not entries(job) and not list(folder.iterdir())


@pytest.mark.cold
def test_a_wedged_caller_blocks_nothing_and_survives_the_stop(python):
    job = python("""
        import events, nccl_spawn, plain
        if __name__ == "__main__":
            job = nccl_spawn.start(plain.has_children, nprocs=2, join=False, shutdown_timeout=5)
            events.wait_for("ready", 2)
            events.block_in_native_code(hold_gil=True)
    """).wait_for("ready", 3)
    listed_as(job, "not answering")
    assert data("stop", job.pid)["exit_status"] is None
    assert len(job.events("finally")) == 2
    assert not job.matching("sleep") and job.status is None


@pytest.mark.cold
def test_a_job_with_no_socket_runs_and_can_be_stopped(spawn):
    refusing = "import sys; sys.addaudithook(lambda name, args: name == 'socket.bind' and "
    refusing += "isinstance(args[1], bytes) and open('/no/socket')); "
    refusing += "from nccl_spawn._cli.main import main; main()"
    job = spawn([sys.executable, "-c", refusing, *command("cli", "plain.waits")[len(CLI) :]])
    listed_as(job.wait_for("ready"), "not answering")
    assert run("stop", job.pid).returncode == 0
    assert (job.end(STOPPING), job.ranks("finally")) == (143, [0, 1])


def test_visitors_that_stall_or_send_junk_delay_nothing(launch):
    job = launch("cli", "plain.waits").wait_for("ready")
    before = psutil.Process(job.pid).num_fds()
    with ExitStack() as opened:
        for word in [b"", b"sto", b"show\n", b"cos\nsystem\n(S'touch ran'\ntR.", bytes(9999)] * 40:
            visitor = opened.enter_context(socket.socket(socket.AF_UNIX))
            visitor.connect(address(job))
            visitor.sendall(word)
        shown(job)
        assert psutil.Process(job.pid).num_fds() < before + 50 and job.err == ""
        assert run("stop", job.pid).returncode == 0
        assert job.end(STOPPING) == 143
    assert not (job.folder / "ran").exists()


def test_what_is_not_a_job_is_refused_and_never_signalled(launch, spawn):
    job = launch("cli", "plain.waits").wait_for("ready")
    stranger = spawn(["sleep", "200"])
    stranger.signal(SIGSTOP)
    process = psutil.Process(stranger.pid)
    born = Path(f"/proc/{stranger.pid}/stat").read_text().rpartition(")")[2].split()[19]
    with socket.socket(socket.AF_UNIX) as forged:
        forged.bind(f"\0nccl_spawn/{stranger.pid}/{born}/1/{'0' * 16}")
        forged.listen()
        for name in (stranger.pid, job.rank_pid(0), f"{job.pid}.2", "0", "1e3"):
            done = run("stop", name, "--kill")
            assert done.returncode == 2 and re.search("is not a job|is neither", done.stderr)
    assert f"a process of job {job.pid}.1" in run("show", job.rank_pid(0)).stderr
    assert process.status() == psutil.STATUS_STOPPED and not job.events("caught")
    stranger.signal(SIGCONT)


def test_a_reused_pid_is_not_taken_for_the_dead_launcher(spawn, write):
    if os.geteuid() != 0:
        pytest.skip("needs root")
    script = write(f"""
        import events, os, psutil, signal, subprocess
        launcher = subprocess.Popen({command("cli", "plain.waits")})
        events.wait_for("ready", 2)
        for each in psutil.process_iter():  # all of this namespace is the test's own
            if any(word.startswith("guardian-of-job") for word in each.cmdline()):
                each.suspend()
        launcher.kill()
        launcher.wait()
        with open("/proc/sys/kernel/ns_last_pid", "w") as last:
            last.write(str(launcher.pid - 1))
        stranger = subprocess.Popen(["sleep", "100"])
        assert stranger.pid == launcher.pid
        subprocess.run([*{JOBS}, "stop", str(launcher.pid), "--kill"], check=True)
        assert stranger.poll() is None
        assert subprocess.run([*{JOBS}, "stop", str(launcher.pid)]).returncode == 2
    """)
    job = spawn(["unshare", "--pid", "--fork", "--mount-proc", sys.executable, script])
    assert job.end() == 0, job


def test_another_user_can_neither_see_nor_stop_it(launch, user):
    job = launch("cli", "plain.waits").wait_for("ready")
    assert data(prefix=user) == []
    assert run("stop", job.pid, prefix=user).returncode == 2
    ask = f"""if True:
        import contextlib, socket
        for word in (b"state\\n", b"show\\n", b"kill\\n"):
            visitor = socket.socket(socket.AF_UNIX)
            visitor.connect({address(job)!r})
            with contextlib.suppress(ConnectionError):
                visitor.send(word)
                assert not visitor.recv(1)
    """
    assert run(prefix=user, program=[sys.executable, "-c", ask]).returncode == 0
    listed_as(job, "starting")


@pytest.mark.parametrize("by_root", [False, True])
def test_the_only_job_needs_no_name_and_root_may_stop_it_too(spawn, user, by_root):
    assert "no jobs are running" in run("stop", prefix=user).stderr
    job = spawn([*user, *command("cli", "plain.waits")]).wait_for("ready")
    assert data("show", prefix=user)["pid"] == job.pid
    assert (run("stop", job.pid) if by_root else run("stop", prefix=user)).returncode == 0
    assert (job.end(STOPPING), job.ranks("finally")) == (143, [0, 1])


def test_gpus_tells_a_jobs_processes_from_others_and_from_orphans(cli, spawn, tmp_path):
    for minor in range(3):
        (tmp_path / f"nvidia{minor}").touch()
    point = f"from nccl_spawn._system import device_files as d; d.FOLDER = {str(tmp_path)!r}; "
    program = [*JOBS[:2], point + JOBS[2]]
    job = cli(f"import plain; held = open('{tmp_path}/nvidia1'); plain.waits(0)").wait_for("ready")
    others = spawn(["sh", "-c", '(sleep 100 < "$0" &); sleep 101 < "$0"', tmp_path / "nvidia0"])
    until(lambda: {"sleep 100", "sleep 101"} <= set(others.commands()), "the holders")

    plain, ours, free = data("gpus", program=program)
    kinds = {each["command"]: (each["job"], each["orphan"]) for each in plain["processes"]}
    assert (kinds["sleep 100"], kinds["sleep 101"]) == ((None, True), (None, False))
    assert [each["job"] for each in ours["processes"]] == [f"{job.pid}.1"] * 2
    assert free == {"gpu": 2, "processes": []}
    assert {*ours, *ours["processes"][0]} <= DOCUMENTED
    assert entries(job, program=program)[0]["gpus"] == [1]
    assert re.search(r"^0 .* orphan +sleep 100$", run("gpus", program=program).stdout, re.M)


@pytest.mark.cold
def test_it_imports_no_torch_and_opens_no_port(launch):
    job = launch("cli", "plain.waits").wait_for("ready")
    imports = run("show", job.pid, env={**os.environ, "PYTHONPROFILEIMPORTTIME": "1"}).stderr
    assert "psutil" in imports and "torch" not in imports
    assert not [
        each for each in psutil.Process(job.pid).net_connections() if each.status == "LISTEN"
    ]


@pytest.mark.parametrize("no_color", ["", "1"])
def test_in_a_terminal_it_fits_escapes_and_stops_a_job_after_ctrl_z(terminal, write, no_color):
    job, script = terminal.job, write("import plain; plain.waits(0)", "t.py")
    os.symlink(script, job.folder / "t.py")
    odd = "$'\\e[2J'[red]" + "界" * 60
    terminal.run([*CLI, "--nproc-per-node=2", "t.py"], f" {odd}")
    pid = psutil.Process(job.wait_for("ready").events("ready")[0]["pid"]).ppid()
    subprocess.run(["stty", "cols", "120"], stdin=terminal.fd, check=True)
    terminal.type("\x1a")
    terminal.expect("Stopped")
    terminal.screen = ""
    terminal.run(["env", "-uCOLUMNS", f"NO_COLOR={no_color}", *JOBS], "; echo done=$?")
    terminal.expect("done=0")
    [line] = re.findall(rf"^{pid} .*", terminal.screen, re.M)
    assert ("\x1b[33mpaused" in line) == (not no_color)
    plain = re.sub(r"\x1b\[\d+m", "", line).rstrip()
    assert "t.py \\x1b[2J[red]界" in plain and plain.endswith("…")
    assert 119 <= len(plain) + plain.count("界") <= 120
    terminal.run([*JOBS, "stop", pid], "; echo done=$?")
    terminal.expect("done=0")
    assert job.ranks("finally") == [0, 1]


def test_the_readmes_table_is_real(spawn):
    def general(line):
        return re.sub(r" +", " ", re.sub(r"\d+(m\d+)?", "N", line))

    heading, _, stalled = (ROOT / "README.md").read_text().split("$ nccl-jobs\n")[1].split("\n")[:3]
    job = spawn([*CLI, "--nproc-per-node=3", ROOT / "examples/faults.py", "hang"])
    listed_as(job, "stalled")

    def lines():  # another test may have a job of another user, which adds a column
        return map(general, re.findall(rf"^(?:PID|{job.pid}) .*", run().stdout, re.M))

    job.until(lambda: list(lines()) == [general(heading), general(stalled)], "the README's lines")


@pytest.mark.cold
def test_a_pipe_gets_no_colour_and_no_control_characters(spawn, write):
    script = write("import plain; plain.waits(0)", "\x1b[2J.py")
    job = spawn([*CLI, script, "\n1 forged \x07", os.fsdecode(b"\xff")]).wait_for("ready", 1)
    shown(job)
    text = run("show", job.pid, env={**os.environ, "FORCE_COLOR": "1"}).stdout
    assert "\\x1b[2J.py" in text and not re.search("[\0-\t\v-\x1f]|^1 forged", text, re.M)
