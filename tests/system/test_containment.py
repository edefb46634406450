"""Nothing of the job outlives it, and nothing else is touched."""

import os
import sys
from contextlib import suppress
from signal import SIGKILL, SIGTERM

import pytest

from harness import CLI, ENTRIES, SANDBOXED, SHORT_GRACE, STOPPING, command

pytestmark = pytest.mark.cold
SHELL = [*CLI, "--shutdown-timeout=0.5", "--no-python", "bash", "-c"]


@pytest.mark.parametrize(
    "leak",
    [
        "env -i setsid -f sleep 100",
        "setsid -f sh -c 'trap \"\" TERM; sleep 100'",
        "setsid -f sh -c 'kill -STOP $$; sleep 100'",
        "(ulimit -x unlimited; sleep 100 &)",  # unmarked, but still in the rank's session
        "setsid -f bash -c '(ulimit -x unlimited; setsid sleep 100); true'",  # a member's child
    ],
)
def test_what_a_command_leaves_is_ended(spawn, leak):
    job = spawn([*SHELL, leak])
    assert job.end(STOPPING) == 0
    assert "sleep 100" in job.err


CHAIN = """
    import events, os, signal, time
    def leave_a_chain(rank=0):
        if os.fork() == 0:
            os.setsid()
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            events.emit("ready")
            end = time.monotonic() + 40
            while time.monotonic() < end:
                time.sleep(0.002)
                if os.fork():
                    os._exit(0)
            os._exit(0)
        events.wait_for("ready", 2)
"""


def test_a_chain_of_processes_that_fork_and_exit_is_caught(cli):
    assert cli(CHAIN + "    leave_a_chain()", "--shutdown-timeout=3").end(STOPPING) == 0


def test_also_if_each_link_is_gone_before_a_slow_sweep_gets_to_it(python):
    caller = """
    import nccl_spawn, posix
    from nccl_spawn._system import guardian
    listdir, delays = os.listdir, [0.2] * 12
    def slow(folder):
        names = listdir(folder)
        if folder == "/proc" and delays:
            time.sleep(delays.pop())
        return names
    if __name__ == "__main__":
        sweep = guardian.sweep
        guardian.sweep = lambda *args: (setattr(posix, "listdir", slow), sweep(*args))[1]
        nccl_spawn.start(leave_a_chain, nprocs=2, shutdown_timeout=3)
        assert len(delays) < 12, "the sweep was not slowed"
    """
    assert python(CHAIN + caller).end(STOPPING) == 0


def test_a_daemon_with_another_group_is_ended(spawn):
    if os.getuid() != 0:
        pytest.skip("needs root, to change the group as a setgid program does")
    daemon = "setpriv --regid=65534 --keep-groups setsid -w sh -c 'sleep 100 &'"
    job = spawn(["setpriv", "--bounding-set=-sys_resource", *SHELL, daemon])
    assert job.end(STOPPING) == 0
    assert "sleep 100" in job.err


def test_the_documented_way_to_outlive_the_job(spawn):
    limit = "--rss" if SANDBOXED else "--locks"
    job = spawn([*SHELL, f"prlimit {limit}=unlimited: setsid -w sh -c 'sleep 100 &'"])
    job.until(lambda: job.status is not None, "the launcher's exit")
    job.until(lambda: job.commands() == ["sleep 100"], "it alone to be left")
    assert (job.status, job.err) == (0, "")


@pytest.mark.parametrize("entry", ENTRIES)
def test_nothing_is_left_at_the_moment_the_launcher_exits(launch, entry):
    job = launch(entry, "plain.has_children").wait_for("ready")
    job.signal(SIGTERM)
    job.until(lambda: job.status is not None, "the launcher's exit")
    assert all("resource_tracker" in each for each in job.commands())  # the caller's own


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("signum", [SIGTERM, SIGKILL])
def test_a_job_beside_it_in_the_same_session_is_not_touched(spawn, write, entry, signum):
    script = write(f"""
        import events, subprocess
        sleeper = subprocess.Popen(["sleep", "100"])
        first = subprocess.Popen({command(entry, "plain.has_children")})
        events.wait_for("ready", 2)
        second = subprocess.Popen({command("cli", "plain.waits")})
        events.wait_for("ready", 4)
        events.emit("both", first=first.pid)
        assert second.wait() == 0 and sleeper.poll() is None
        sleeper.kill()
    """)
    job = spawn([sys.executable, script], env=SHORT_GRACE).wait_for("both", 1)
    job.signal(signum, job.events("both")[0]["first"])
    job.until(lambda: not job.matching("has_children"), "the first job's end")
    job.until(lambda: len(job.matching("guardian-of-job")) == 2, "its guardian's end")
    job.release()
    assert job.end() == 0, job


def test_an_inner_job_is_gone_when_the_outer_launcher_exits(spawn):
    inner_job = command("cli", "plain.blocked")
    job = spawn([*CLI, "--no-python", *inner_job], env=SHORT_GRACE).wait_for("ready")
    [inner] = [p for p in job.matching("nccl_spawn supervisor") if p.pid != job.pid]
    inner.kill()
    job.until(lambda: job.status is not None, "the outer launcher's exit")
    assert job.commands() == []


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize("signum", [SIGTERM, SIGKILL])
def test_it_works_without_pidfds_or_memfds(launch, write, entry, signum):
    site = write("import os\ndel os.pidfd_open, os.memfd_create", "old/sitecustomize.py")
    job = launch(entry, "plain.has_children", env={"PYTHONPATH": str(site.parent)})
    job.wait_for("ready")
    held = []
    for fd in os.listdir(f"/proc/{job.pid}/fd"):
        with suppress(FileNotFoundError):  # it has closed that one since
            held.append(os.readlink(f"/proc/{job.pid}/fd/{fd}"))
    assert not [target for target in held if "[pidfd]" in target or "memfd:" in target]
    job.signal(signum)
    assert job.end(STOPPING) == 128 + signum
    assert job.ranks("finally") == [0, 1]


@pytest.mark.skipif(SANDBOXED, reason="under gVisor every job does")
def test_it_falls_back_to_another_limit_for_its_marker(spawn):
    job = spawn(
        ["prlimit", "--locks=100", *command("cli", "plain.leaves_a_daemon")], env=SHORT_GRACE
    )
    job.release()
    assert job.end(STOPPING) == 0
    assert job.err.partition("warning")[2].count("sleep 100") == 2


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.cold(False)
def test_killed_ranks_leave_nothing_in_shared_memory(spawn, write, entry):
    script = write("""
        import events, multiprocessing, os, sys, torch, nccl_spawn
        def work(rank):
            torch.multiprocessing.set_sharing_strategy("file_system")
            lock = multiprocessing.get_context("spawn").Lock()
            tensor = torch.ones(1000).share_memory_()
            name = tensor.untyped_storage()._share_filename_cpu_()[1].decode()
            events.emit("made", files=["sem." + lock._semlock.name[1:], name[1:]])
            events.block_in_native_code()
        if __name__ == "__main__":
            if "RANK" in os.environ:
                work(0)
            try:
                nccl_spawn.start(work, nprocs=2)
            except Exception:
                events.emit("seen", files=os.listdir("/dev/shm"))
    """)
    launcher = [*CLI, "--nproc-per-node=2"] if entry == "cli" else [sys.executable]
    job = spawn([*launcher, script], env={"NCCL_SPAWN_SHUTDOWN_TIMEOUT": "0"}).wait_for("ready")
    made = {name for event in job.events("made") for name in event["files"]}
    assert len(made & set(os.listdir("/dev/shm"))) == 4
    job.signal(SIGKILL, job.events("made")[0]["pid"])
    job.end()
    seen = job.events("seen")[0]["files"] if entry == "start" else os.listdir("/dev/shm")
    assert not made & set(seen)


def test_a_process_that_outlives_sigkill_is_a_leak_error(python):
    if os.getuid() != 0:
        pytest.skip("needs root, to start a process that the supervisor may not signal")
    job = python("""
        import ctypes, events, nccl_spawn, subprocess, threading, os
        def work(rank):
            subprocess.Popen(["sleep", "100"], user=65534)
            events.emit("ready")
        if __name__ == "__main__":
            header = (ctypes.c_uint32 * 2)(0x20080522, 0)
            data = (ctypes.c_uint32 * 6)()
            libc = ctypes.CDLL(None)
            libc.capget(header, data)
            data[0] &= ~(1 << 5)  # CAP_KILL
            assert libc.capset(header, data) == 0
            try:
                nccl_spawn.start(work, shutdown_timeout=3)
            except nccl_spawn.LeakError as error:
                events.emit("leak", text=str(error))
    """).wait_for("leak", 1)
    assert "sleep 100" in job.events("leak")[0]["text"]


@pytest.mark.parametrize("entry", ENTRIES)
def test_running_out_of_descriptors_half_way_is_one_clear_error(spawn, entry):
    job = spawn(["prlimit", "--nofile=64", *command(entry, "plain.waits", nprocs=40)])
    assert job.end(STOPPING) == 1
    text = job.err + "".join(event["text"] for event in job.events("error"))
    assert text.count("Too many open files") == 1, job
    assert "ulimit -n" in text
    assert "after 0 of" not in text
    assert "Traceback" not in text


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.skipif(SANDBOXED, reason="gVisor lacks the secure bits that set this up")
@pytest.mark.parametrize("limit", [2, 4, 7, 12])
def test_running_out_of_processes_is_a_clear_error(spawn, tmp_path, entry, limit):
    if os.getuid() != 0:
        pytest.skip("needs root, to count processes under a user id of their own")
    # RLIMIT_NPROC counts by real user id, and spares root and these two capabilities.
    user = f"--ruid={2_000_000 + os.getpid()}"
    limited = ["setpriv", user, "--securebits=+no_setuid_fixup"]
    limited += ["--bounding-set=-sys_resource,-sys_admin", "prlimit", f"--nproc={limit}"]
    job = spawn([*limited, *command(entry, "plain.waits", nprocs=20)])
    assert job.end(STOPPING) == 1
    text = job.err + "".join(event["text"] for event in job.events("error"))
    assert "ulimit -u" in text, job
    assert "Traceback" not in text


@pytest.mark.parametrize("entry", ENTRIES)
def test_descriptors_above_1024_are_no_trouble(spawn, write, entry):
    script = write(f"""
        import os, resource
        resource.setrlimit(resource.RLIMIT_NOFILE, (2048, 2048))
        for _ in range(1100):
            os.set_inheritable(os.open(os.devnull, os.O_RDONLY), True)
        argv = {command(entry, "plain.raises", flags=["--tee=3", "--log-dir=logs"])}
        os.execv(argv[0], argv)
    """)
    job = spawn([sys.executable, script]).wait_for("ready")
    job.release()
    assert job.end() == 1
    assert job.ranks("finally") == [0, 1]
