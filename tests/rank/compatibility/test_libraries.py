"""Real libraries that touch what a rank changes, beside torch's launchers."""

import sys
from signal import SIGTERM

import pytest

from harness import CLI, TORCHRUN, told
from harness.marks import needs, peer

# These libraries patch Python before torch is imported, or as it starts.
pytestmark = [pytest.mark.clients, pytest.mark.cold]
FUNCTION_LAUNCHERS = ["nccl_spawn.start", peer("mp.start_processes")]


@pytest.fixture
def both(spawn, write):
    def start(text, *before, **options):
        flags = ["--standalone", "--nproc-per-node=2", *before, write(text)]
        return [spawn([*launcher, *flags], **options) for launcher in (CLI, TORCHRUN)]

    return start


GEVENT = """
    from gevent import monkey; monkey.patch_all()
    import events, gevent, habits, os, signal, sys, threading, time
    def work(rank):
        stop = []
        gevent.signal_handler(signal.SIGTERM, stop.append, 1)
        gevent.joinall([gevent.spawn(time.sleep, 0.1) for _ in range(3)])
        if os.environ["JOB_END"] == "stop":
            events.emit("ready")
            events.wait(lambda: stop)
        habits.tell(len(stop))
"""


@pytest.mark.parametrize("end", ["stop", "finish"])
def test_gevent_in_a_script(both, end):
    needs("gevent")
    ours, theirs = both(GEVENT + "    work(0)", env={"JOB_END": end})
    for job in (ours, theirs) if end == "stop" else ():
        job.wait_for("ready").signal(SIGTERM)
    assert ours.end() == (143 if end == "stop" else 0), ours
    theirs.end()
    assert told(ours) == told(theirs) == [str(int(end == "stop"))] * 2
    assert "Traceback" not in ours.err


@pytest.mark.parametrize("launcher", FUNCTION_LAUNCHERS)
@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize("threads", [True, False])
def test_gevent_in_the_caller_too(python, launcher, method, threads):
    needs("gevent")
    call = f"""
    def dies(rank):
        os._exit(7)
    if __name__ == "__main__":
        import nccl_spawn, torch.multiprocessing as mp
        {launcher}(work, nprocs=2, start_method="{method}")
        assert not signal.pthread_sigmask(signal.SIG_BLOCK, [])
        # With a SIGCHLD handler gevent reaps every child, and multiprocessing loses their statuses.
        caught = int(open("/proc/self/status").read().split("SigCgt:")[1].split()[0], 16)
        assert "{method}" == "fork" or not caught >> (signal.SIGCHLD - 1) & 1
        try:
            {launcher}(dies, start_method="{method}")
        except mp.ProcessExitedException as error:
            habits.tell(error.exit_code)
    """
    script = GEVENT.replace("patch_all()", f"patch_all(thread={threads})") + call
    job = python(script, env={"JOB_END": "finish"})
    assert (job.end(), told(job)) == (0, ["0", "0", "7"]), job
    assert "Traceback" not in job.err


@pytest.mark.parametrize("launcher", FUNCTION_LAUNCHERS)
@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_coverage_keeps_the_lines_of_each_rank(spawn, write, launcher, method):
    needs("coverage")
    from coverage import CoverageData

    script = write(f"""\
        import nccl_spawn, torch.multiprocessing as mp
        def work(rank):
            if rank:
                return "line 4"
            return "line 5"
        if __name__ == "__main__":
            {launcher}(work, nprocs=2, start_method="{method}")
    """)
    settings = write(f"[run]\nconcurrency=multiprocessing\nparallel=1\ninclude={script}", "rc")
    job = spawn([sys.executable, "-m", "coverage", "run", f"--rcfile={settings}", script])
    assert job.end() == 0, job
    lines = set()
    for path in job.folder.glob(".coverage.*"):
        (data := CoverageData(str(path))).read()
        lines.update(data.lines(str(script)) or ())
    assert {4, 5} <= lines


def test_after_wandb_init_a_traceback_is_printed_once_and_the_run_knows_that_it_failed(both):
    needs("wandb")
    script = """
        import events, habits, os
        if events.rank == 1:
            import atexit, sys, wandb
            wandb.init(mode="offline", dir=".")
            atexit.register(lambda: habits.tell(sys.excepthook.__self__.exit_code))
            {}["the key"]
    """
    env = {"WANDB_ERROR_REPORTING": "false", "HOME": ".", "WANDB_MODE": "offline"}
    ours, theirs = both(script, env=env)
    assert ours.end() == theirs.end() == 1
    assert told(ours) == told(theirs) == ["1"], ours
    assert ours.err.count("Traceback") == 1, ours
    assert ours.err.endswith("KeyError: 'the key'\n")
    assert "nccl_spawn/" not in ours.err


def test_pytest_as_the_script(both):
    script = """
        import habits, pytest, time
        @pytest.mark.timeout(0.2)
        @pytest.mark.xfail(strict=True)
        def test_slow():
            time.sleep(60)
        def test_unraisable():
            class Broken:
                def __del__(self):
                    raise ValueError
            Broken()
        def test_handler():
            import signal
            previous = signal.signal(signal.SIGTERM, signal.SIG_IGN)
            signal.signal(signal.SIGTERM, previous)
            assert previous == signal.SIG_DFL
    """
    for job in both(script, "-m", "pytest", "-p", "no:cacheprovider"):
        assert job.end() == 0, job
        assert job.out.count("2 passed, 1 xfailed, 1 warning") == 2, job


def test_accelerates_debug_launcher(python):
    needs("accelerate")
    job = python("""
        import accelerate, habits, nccl_spawn, torch.multiprocessing
        torch.multiprocessing.start_processes = nccl_spawn.start
        def work():
            accelerator = accelerate.Accelerator()
            accelerator.wait_for_everyone()
            habits.tell(accelerator.num_processes)
        accelerate.debug_launcher(work)
    """)
    assert (job.end(), told(job)) == (0, ["2", "2"]), job
