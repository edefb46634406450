"""pytest --fail-on-leak."""

import sys
from signal import SIGKILL

import pytest

from harness import STOPPING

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


@pytest.fixture
def run_pytest(spawn, write):
    def start(suite, *flags):
        path = write(suite, "test_inner.py")
        env = {"PYTEST_XDIST_WORKER": None, "COLUMNS": "200"}
        return spawn([sys.executable, "-m", "pytest", "-q", "-rE", path, *flags], env=env)

    return start


@pytest.mark.parametrize(
    "flags", [["--fail-on-leak"], ["-o", "fail_on_leak=true"], ["--fail-on-leak", "-n2"]]
)
def test_only_the_tests_that_leak_fail(run_pytest, flags):
    job = run_pytest(SUITE, *flags)
    assert job.end(60) == 1
    errors = sorted(
        line.split("::")[1].split()[0] for line in job.out.splitlines() if line.startswith("ERROR ")
    )
    assert errors == ["test_leaks", "test_leaks_through_the_fork_server"], job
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


def test_what_a_wider_fixture_leaves_is_ended_at_the_end(run_pytest):
    suite = """
        import pytest, subprocess
        @pytest.fixture(scope="session")
        def careless():
            subprocess.run(["setsid", "-f", "sleep", "100"])
        def test_innocent(careless):
            pass
    """
    job = run_pytest(suite, "--fail-on-leak")
    assert job.end(60) == 0
    assert "sleep 100" in job.err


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
