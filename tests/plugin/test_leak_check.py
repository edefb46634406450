"""pytest --fail-on-leak and --warn-on-leak."""

import re
from signal import SIGKILL

import pytest

from harness import STOPPING
from harness.marks import long, needs

pytestmark = pytest.mark.cold
SUITE = """
    import concurrent.futures, multiprocessing, os, subprocess, pytest, nccl_spawn

    @pytest.fixture(scope="module")
    def server():
        with subprocess.Popen(["sleep", "101"]) as process:
            yield process
            process.kill()

    @pytest.fixture(scope="module")
    def pool():
        context = multiprocessing.get_context("spawn")
        with concurrent.futures.ProcessPoolExecutor(1, context) as pool:
            yield pool

    @pytest.fixture
    def own():
        with subprocess.Popen(["sleep", "102"]) as process:
            yield
            process.kill()

    def test_fixtures(server, pool, own):
        assert pool.submit(abs, -1).result() == 1

    def test_helpers():
        process = multiprocessing.get_context("forkserver").Process(target=os.getpid)
        process.start()
        process.join()
        nccl_spawn.run(abs)

    def test_leaks():
        subprocess.run(["env", "-i", "setsid", "-f", "sleep", "100"])

    def test_leaks_through_the_fork_server():
        import time
        multiprocessing.get_context("forkserver").Process(target=time.sleep, args=(100,)).start()

    def test_fixtures_are_still_there(server, pool):
        assert server.poll() is None and pool.submit(abs, -1).result() == 1
"""
HANGS = """
    import events, subprocess
    def test_hangs():
        subprocess.run(["env", "-i", "setsid", "-f", "sleep", "100"])
        events.emit("ready")
        events.idle()
"""


OWNED = """
    import atexit, multiprocessing, os, signal, subprocess, types, unittest, pytest
    from concurrent.futures import ProcessPoolExecutor
    from torch.utils.data import DataLoader

    twice = pytest.mark.parametrize("round", [0, 1])
    kept = {}

    def loader():
        return DataLoader(range(8), num_workers=1, persistent_workers=True)

    def test_a_loader_in_a_cycle():
        trainer = types.SimpleNamespace(loader=loader())
        trainer.me = trainer
        list(trainer.loader)

    @pytest.fixture
    def own():
        return loader()

    def test_a_loader_of_its_fixture(own):
        list(own)

    @pytest.fixture(scope="module")
    def deep():
        return [[[[[[[loader()]]]]]]]

    @twice
    def test_a_loader_deep_in_a_wider_fixture(deep, round):
        assert len(list(deep[0][0][0][0][0][0][0])) == 8

    @twice
    def test_a_global_loader(round):
        assert len(list(kept.setdefault("loader", loader()))) == 8

    @pytest.fixture(scope="module")
    def factory():
        pids = []
        def get():
            if not pids:
                pids.append(subprocess.Popen(["sleep", "100"]).pid)
            return pids[0]
        yield get
        os.kill(pids[0], signal.SIGKILL)

    @twice
    def test_a_factory_that_keeps_only_the_pid(factory, round):
        assert b"sleep" in open(f"/proc/{factory()}/cmdline", "rb").read()

    @pytest.fixture(scope="module")
    def daemon():
        pid = int(subprocess.check_output(["sh", "-c", "sleep 101 > /dev/null & echo $!"]))
        yield pid
        os.kill(pid, signal.SIGKILL)

    @twice
    def test_a_fixtures_daemon(daemon, round):
        assert b"sleep" in open(f"/proc/{daemon}/cmdline", "rb").read()

    @twice
    def test_a_pool_that_ends_at_exit(round):
        assert kept.setdefault("pool", ProcessPoolExecutor(1)).submit(abs, -1).result() == 1

    def test_a_manager_that_ends_at_exit():
        kept["manager"] = multiprocessing.Manager()

    class TestEndedByPid(unittest.TestCase):
        @classmethod
        def tearDownClass(cls):
            os.kill(kept["pid"], signal.SIGKILL)

        def test_first(self):
            kept["pid"] = subprocess.Popen(["sleep", "103"]).pid

        def test_second(self):
            assert b"sleep" in open(f"/proc/{kept['pid']}/cmdline", "rb").read()

    def test_a_child_that_an_exit_handler_ends():
        atexit.register(subprocess.Popen(["sleep", "102"]).kill)

    def test_a_helper_that_ends_with_its_pipe():
        kept["helper"] = subprocess.Popen(["cat"], stdin=subprocess.PIPE)

    def test_a_child_that_was_told_to_end():
        code = "trap 'sleep 0.2; exit' TERM; echo; for i in $(seq 999); do sleep 0.1; done"
        child = subprocess.Popen(["sh", "-c", code], stdout=subprocess.PIPE)
        child.stdout.readline()
        child.terminate()
"""
OF_LIBRARIES = """
    import joblib, pytest, torch.distributed as dist
    from torch.testing._internal import common_distributed

    @pytest.mark.parametrize("round", [0, 1])
    def test_joblib(round):
        assert joblib.Parallel(2)(joblib.delayed(abs)(-x) for x in range(3)) == [0, 1, 2]

    class TestKeptRanks(common_distributed.MultiProcContinuousTest):
        world_size = 2
        backend_str = classmethod(lambda cls: "gloo")

        def test_first(self):
            dist.barrier()

        def test_second(self):
            dist.barrier()
"""
UNOWNED = """
    import multiprocessing, os, subprocess, time, psutil, pytest

    pids = []

    @pytest.fixture(scope="session", autouse=True)
    def everywhere():
        yield

    def test_dropped(tmp_path):
        pids.append(subprocess.Popen(["sleep", "100"]).pid)

    def test_the_dropped_one_is_gone_at_once():
        for pid in pids:
            assert not psutil.pid_exists(pid) or psutil.Process(pid).status() == "zombie"

    @pytest.mark.xfail
    def test_in_an_xfail():
        child = subprocess.Popen(["sleep", "101"])
        assert not child

    @pytest.fixture(scope="module")
    def fork_server():
        process = multiprocessing.get_context("forkserver").Process(target=os.getpid)
        process.start()
        process.join()

    def test_through_a_fixtures_fork_server(fork_server):
        context = multiprocessing.get_context("forkserver")
        context.Process(target=time.sleep, args=(100,), daemon=True).start()

    @pytest.fixture(scope="module")
    def pool():
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            yield pool

    def test_through_a_fixtures_pool(pool):
        pool.apply(os.system, ("setsid -f sleep 102",))

    @pytest.mark.allow_leaks
    def test_marked():
        subprocess.Popen(["sleep", "103"])

    def test_listed():
        subprocess.Popen(["/bin/sh", "-c", "sleep 104; : cache server"])

    def test_last():
        pass
"""
HELD = """
    import multiprocessing, subprocess, time

    kept = []

    def test_keeps_a_popen():
        kept.append(subprocess.Popen(["sleep", "100"]))

    def test_keeps_a_process():
        kept.append(multiprocessing.Process(target=time.sleep, args=(200,)))
        kept[-1].start()

    def test_last():
        pass
"""


def errors(job):
    lines = (line for line in job.out.splitlines() if line.startswith("ERROR "))
    return sorted(line.split("::")[1].split()[0] for line in lines)


@pytest.mark.parametrize(
    "flags", [["--fail-on-leak"], ["-o", "fail_on_leak=true"], long(["--fail-on-leak", "-n2"])]
)
def test_only_the_tests_that_leak_fail(run_pytest, flags):
    job = run_pytest(SUITE, *flags)
    assert job.end(60) == 1
    assert errors(job) == ["test_leaks", "test_leaks_through_the_fork_server"], job
    assert "5 passed" in job.out
    assert ": sleep 100" in job.out


@pytest.mark.parametrize("flags", [[], ["-n1"]])
def test_nothing_stays_if_pytest_is_killed(run_pytest, flags):
    job = run_pytest(HANGS, "--fail-on-leak", *flags).wait_for("ready", 1)
    job.signal(SIGKILL)
    assert job.end(STOPPING) == 137


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_nothing_stays_after_pytest_timeout(run_pytest, method):
    job = run_pytest(HANGS, "--fail-on-leak", "--timeout=2", f"--timeout-method={method}")
    assert job.wait_for("ready", 1).end(STOPPING) == 1


def test_what_a_wider_fixture_leaves_fails_the_run(run_pytest):
    suite = """
        import pytest, subprocess
        @pytest.fixture(scope="session")
        def careless():
            subprocess.run(["setsid", "-f", "sleep", "100"])
        def test_innocent(careless):
            pass
    """
    job = run_pytest(suite, "--fail-on-leak")
    assert job.end(60) == 1
    assert "its fixture 'careless' left processes behind" in job.out
    assert "sleep 100" in job.out


@pytest.mark.cold(False)
def test_a_process_that_its_owner_ends_in_time_is_no_leak(run_pytest):
    job = run_pytest(OWNED, "--fail-on-leak")
    assert (job.end(), errors(job)) == (0, []), job
    assert "18 passed" in job.out and "nccl_spawn:" not in job.err


@pytest.mark.clients
@pytest.mark.cold(False)
def test_the_pools_of_joblib_and_of_torchs_tests_are_no_leak(run_pytest):
    needs("joblib"), needs("expecttest")
    job = run_pytest(OF_LIBRARIES, "--fail-on-leak")
    assert job.end() == 0, job
    assert "4 passed" in job.out


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_a_process_that_nobody_ends_is_its_tests_error(run_pytest, workers):
    job = run_pytest(UNOWNED, "--fail-on-leak", workers, "-o", "allowed_leaks=sh *cache server")
    assert job.end() == 1, job
    leaky = ["dropped", "in_an_xfail", "through_a_fixtures_fork_server", "through_a_fixtures_pool"]
    assert errors(job) == [f"test_{name}" for name in leaky], job
    assert "7 passed, 1 xfailed" in job.out and "nccl_spawn:" not in job.err
    assert (job.folder / "junit.xml").read_text().count("<error ") == 4


@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_one_that_is_held_and_never_ended_fails_the_run_at_its_exit(run_pytest, workers):
    job = run_pytest(HELD, "--fail-on-leak", workers)
    assert job.end(90) == 1, job
    named = re.findall(r"nccl_spawn: error: \S*::(\w+): the test left", job.err)
    assert sorted(named) == ["test_keeps_a_popen", "test_keeps_a_process"], job


@pytest.mark.clients
def test_a_rerun_that_passes_does_not_hide_the_first_attempts_leak(run_pytest):
    needs("pytest_rerunfailures")
    suite = """
        import subprocess
        attempts = []
        def test_flaky():
            attempts.append(None)
            if len(attempts) == 1:
                subprocess.Popen(["sleep", "100"])
                raise OSError
    """
    job = run_pytest(suite, "--fail-on-leak", "--reruns=1")
    assert (job.end(), errors(job)) == (1, ["test_flaky"]), job
    assert "sleep 100" in job.out


def test_mocks_of_a_wide_fixture_do_not_shift_the_blame(run_pytest):
    suite = """
        import subprocess, pytest
        from unittest import mock

        @pytest.fixture(scope="module", autouse=True)
        def mocks():
            with mock.patch("os.listdir"), mock.patch("builtins.open"), mock.patch("json.dumps"):
                yield

        def test_leaks():
            subprocess.Popen(["sleep", "100"])

        def test_innocent():
            pass
    """
    job = run_pytest(suite, "--fail-on-leak")
    assert (job.end(), errors(job)) == (1, ["test_leaks"]), job


def test_a_mode_that_only_reports_fails_nothing_and_ends_nothing(run_pytest):
    suite = """
        import subprocess
        def test_leaks():
            subprocess.Popen(["sleep", "100"])
    """
    job = run_pytest(suite, "--warn-on-leak", "-o", "fail_on_leak=true")
    job.until(lambda: job.status is not None, "pytest to exit")
    assert (job.status, job.commands()) == (0, ["sleep 100"]), job
    assert re.search(r"warning: \S*::test_leaks: the test left .*\n.*: sleep 100", job.err)


def test_unasked_it_changes_nothing(run_pytest):
    import resource

    job = run_pytest(f"""
        import resource, sys
        def test_untouched():
            ours = {{name for name in sys.modules if name.startswith(("nccl_spawn", "torch"))}}
            assert ours == {{"nccl_spawn", "nccl_spawn.pytest_plugin"}}
            assert resource.getrlimit(10) == {resource.getrlimit(10)}
    """)
    assert job.end() == 0, job
