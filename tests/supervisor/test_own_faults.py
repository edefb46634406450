"""The supervisor or its guardian fails. The job is still ended, and never passes for a success."""

import sys
from signal import SIGKILL, SIGTERM, SIGURG

import pytest

from harness import ENTRIES, STOPPING

pytestmark = pytest.mark.cold


@pytest.fixture
def faulty(launch, write):
    """Launch with some code run first in the launcher's process, and in no other."""

    def start(entry, workload, code):
        guarded = f"import os\nif not os.environ.get('FAULTY'):\n    exec({code!r})\n"
        site = write(guarded + "os.environ['FAULTY'] = '1'", "site/sitecustomize.py")
        return launch(entry, workload, env={"PYTHONPATH": str(site.parent)})

    return start


@pytest.mark.parametrize("limit", [256, 0])
def test_a_caller_with_no_descriptor_left_still_ends_its_job(python, limit):
    job = python(f"""
        import contextlib, events, nccl_spawn, os, resource, subprocess
        def work(rank):
            events.emit("child", child=subprocess.Popen(["sleep", "100"]).pid)
            events.gate()
        context = nccl_spawn.start(work, join=False, start_method="fork", shutdown_timeout=2)
        events.wait_for("child")
        limits, held = resource.getrlimit(resource.RLIMIT_NOFILE), []
        resource.setrlimit(resource.RLIMIT_NOFILE, ({limit}, limits[1]))
        with contextlib.suppress(OSError):
            for _ in range(300):
                held.append(open(os.devnull))
        os.mkdir(os.environ["JOB_EVENTS"] + ".gate")
        try:
            while not context.join():
                pass
            end = "success"
        except OSError:
            end = "error"
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        events.emit("joined", end=end)
        events.idle()
    """).wait_for("joined", 1)
    assert not job.matching("sleep 100")
    assert job.events("joined")[0]["end"] == ("success" if limit else "error"), job


@pytest.mark.parametrize("entry", ENTRIES)
def test_when_our_sweep_fails_the_guardian_makes_one(faulty, entry):
    code = "import posix; posix.listdir = lambda at: os.listdir('/no' if at == '/proc' else at)"
    job = faulty(entry, "plain.leaves_a_daemon", code)
    job.release()
    job.until(lambda: job.status is not None, "the launcher's exit")
    assert not job.matching("sleep 100")
    assert (job.status, job.report["cause"]["kind"]) == (1, "internal"), job
    assert "the supervisor itself failed: FileNotFoundError" in job.err


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_fault_in_the_loop_stops_the_ranks_in_the_usual_way(faulty, entry):
    broken = "os.path.exists('broken') and 1 / 0"
    code = (
        f"import socket; real = socket.recv_fds; socket.recv_fds = lambda *a: {broken} or real(*a)"
    )
    job = faulty(entry, "plain.waits", code).wait_for("ready")
    (job.folder / "broken").touch()
    job.send(SIGURG, job.matching("nccl_spawn rank 0"))  # so that there is something to read
    assert (job.end(STOPPING), job.report["cause"]["kind"]) == (1, "internal"), job
    assert job.ranks("finally") == [0, 1]


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_closed_channel_that_is_reset_for_ever_as_under_gvisor(faulty, entry):
    code = (
        "import socket\nreal = socket.recv_fds\n"
        "def receive(*arguments):\n"
        "    if not (packet := real(*arguments))[0]:\n"
        "        raise ConnectionResetError\n"
        "    return packet\n"
        "socket.recv_fds = receive"
    )
    job = faulty(entry, "plain.returns", code).wait_for("returned")
    assert job.end(STOPPING) == 0


def start_with_python(python, executable):
    return python(f"""
        import nccl_spawn, plain, sys
        sys.executable = {str(executable)!r}
        nccl_spawn.start(plain.has_children, start_method="fork", shutdown_timeout=8)
    """).wait_for("ready", 1)


def test_the_guardian_runs_on_a_python_that_needs_pythonhome(python, write):
    needy = write(
        f"""\
        #!/bin/sh
        case "$1" in -*[IE]*) exit 1;; esac
        test "$PYTHONHOME" && exec {sys.executable} "$@"
        """,
        "python",
    )
    needy.chmod(0o755)
    job = start_with_python(python, needy)
    job.signal(SIGKILL)
    assert (job.end(STOPPING), job.err) == (137, "")


@pytest.mark.parametrize("executable", ["/bin/false", "/no/such/python"])
def test_a_guardian_that_cannot_start_is_one_warning(python, executable):
    job = start_with_python(python, executable)
    job.until(lambda: "warning: the guardian does not run" in job.err, "the warning", STOPPING)
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143
    assert job.err.count("does not run") == 1
