"""@pytest.mark.nccl_spawn."""

import subprocess
import sys
from signal import SIGINT, SIGKILL
from xml.etree import ElementTree

import pytest

from harness import STOPPING, workload_file
from harness.marks import long, needs

KINDS = {"failure": "failed", "error": "error", "pytest.skip": "skipped", "pytest.xfail": "xfailed"}
WAITS = """
    import events, pytest, subprocess

    @pytest.fixture
    def resource():
        yield
        events.emit("torn down")

    @pytest.mark.nccl_spawn(nprocs=2)
    def test_waits(resource):
        subprocess.run(["setsid", "-f", "sleep", "200"])
        events.emit("ready")
        events.idle()

    @pytest.mark.nccl_spawn(nprocs=2)
    def test_next():
        pass
"""


def results(job):
    """Each test's outcome and text, from JUnit's file."""
    found = []
    for case in ElementTree.parse(job.folder / "junit.xml").iter("testcase"):
        bad = [each for each in case if each.tag in ("failure", "error", "skipped")]
        kinds = [KINDS[each.get("type") or each.tag] for each in bad] or ["passed"]
        found.append((case.get("name"), *kinds, "".join(case.itertext())))
    return found


@pytest.mark.parametrize(
    "flags", [[], long(["-n1", "--import-mode=importlib"])], ids=["plain", "xdist"]
)
@pytest.mark.waits
def test_each_test_has_one_result_and_the_right_one(run_pytest, flags):
    suite, flags = workload_file("marked_suite").read_text(), ["--strict-markers", *flags]
    job = run_pytest(suite, *flags, "-o", "junit_logging=all", env={"CUDA_VISIBLE_DEVICES": ""})
    assert job.end(400) == 1, job
    found = results(job)
    assert [(name, text) for name, kind, text in found if kind != name.split("_")[1]] == []
    texts = {name.removeprefix("test_"): text for name, _, text in found}
    assert len(texts) == len(found) == 41

    for name, expected in {
        "failed_by_an_assertion": [
            "assert [1, 1] == [1, 0]",
            "rank 1 failed",
            "said by 1",
            "logged",
        ],
        "failed_while_its_teardown_waits_for_a_busy_peer": ["assert 1 == 0"],
        "failed_by_a_crash": ["rank 1", "SIGSEGV", "ctypes.string_at(0)", "last words"],
        "failed_among_mocks": ["assert 1 == 0", "rank 1 failed"],
        "failed_by_os_exit": ["rank 1", "exit code 0"],
        "failed_by_a_deadlock": ["deadlock: ranks 0 and 1 wait for each other", "dist.recv("],
        "failed_by_leaving_early": ["rank 0 left early"],
        "failed_by_its_timeout": ["timeout of 0.5 s"],
        "failed_although_a_peer_skips": ["ValueError: later"],
        "failed_although_a_peer_raises_the_named_error": ["ValueError: later"],
        "failed_by_a_teardown_that_waits_after_a_skip": ["deadlock", "rank 1 had skipped"],
        "failed_in_two_subtests": ["(case=1)", "(case=2)"],
        "skipped_for_want_of_gpus": ["needs 2 GPUs"],
        "error_of_a_mistyped_keyword": ["not nproc"],
        "passed_last_and_leaves_a_process": ["sleep 200"],
    }.items():
        assert [each for each in expected if each not in texts[name]] == [], texts[name]
    assert "by peer" not in texts["failed_by_an_assertion"]
    assert "pluggy" not in texts["failed_by_a_crash"]
    assert job.out.count("DeprecationWarning: mind the gap") == 1
    assert "which is slow" not in job.out
    assert '<property name="loss" value="0.5"' in (job.folder / "junit.xml").read_text()
    assert job.ranks("wide fixture") == [0, 0, 1, 1]
    assert [len(job.events(name)) for name in ("torn down", "test's exit handler")] == [2, 4]
    assert len(job.events("module's exit handler")) == 2  # pytest's own, and the fork server


@pytest.mark.cold
def test_pytests_own_process_passes_on_neither_its_state_nor_its_threads(run_pytest):
    job = run_pytest("""
        import os, sys, threading, events, pytest

        state = []

        def test_plain():
            state.append(1)
            os.environ["LEFT"] = "over"
            threading.Thread(target=events.idle, daemon=True).start()

        @pytest.mark.nccl_spawn(nprocs=1)
        class TestMarked:
            def test_it(self):
                assert (state, os.environ.get("LEFT"), threading.active_count()) == ([], None, 1)

        def test_plain_again():
            assert "torch" not in sys.modules
    """)
    assert job.end() == 0, job


def test_a_conftests_hooks_start_before_any_test_and_see_the_result(run_pytest, write):
    hooks = """
        import os, events, pytest

        def pytest_sessionstart(session):
            is_warm = session.config.pluginmanager.has_plugin("nccl_spawn-rank")
            events.emit("hook", said=f"start, {is_warm}")

        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_makereport(item, call):
            report = yield
            if call.when == "call" and "RANK" not in os.environ:
                assert set(item.fixturenames) <= set(item.funcargs)
                events.emit("hook", said=f"{report.outcome}, {bool(call.excinfo)}")
            return report
    """
    write(hooks, "conftest.py")
    job = run_pytest("""
        import pytest

        def test_plain():
            pass

        @pytest.mark.nccl_spawn(nprocs=1)
        def test_marked(tmp_path):
            assert not tmp_path
    """)
    assert job.end() == 1, job
    said = [each["said"] for each in job.events("hook")]
    assert said == ["start, False", "start, True", "passed, False", "failed, True"], job


def test_a_module_that_makes_a_fork_unsafe_is_imported_by_each_rank(run_pytest):
    job = run_pytest("""
        import threading, events, pytest

        thread = threading.Thread(target=events.idle, daemon=True)
        thread.start()

        @pytest.mark.nccl_spawn(nprocs=2)
        def test_it(tmp_path):
            assert thread.is_alive()
    """)
    assert job.end() == 0, job
    assert "each rank imports the tests for itself" in job.out


@pytest.mark.parametrize("signum", [SIGINT, SIGKILL])
def test_nothing_stays_when_pytest_is_stopped(run_pytest, signum):
    job = run_pytest(WAITS).wait_for("ready")
    job.signal_group(signum)
    assert job.end(STOPPING) == (2 if signum == SIGINT else 137), job
    assert signum == SIGKILL or len(job.events("torn down")) == 2


@pytest.mark.parametrize("method", ["signal", "thread"])
def test_pytest_timeout_ends_the_ranks(run_pytest, method):
    # The timer is fired once the ranks are there, however long they take to start.
    suite = f"""{WAITS}
    import os, signal, threading
    if "RANK" not in os.environ and "OMP_NUM_THREADS" not in os.environ:
        def fire():
            events.wait_for("ready", 2)
            for each in threading.enumerate():
                if isinstance(each, threading.Timer):
                    each.function(*each.args)
            os.kill(os.getpid(), signal.SIGALRM)
        threading.Thread(target=fire, daemon=True).start()
    """
    flags = "--timeout=500", f"--timeout-method={method}"
    job = run_pytest(suite, *flags, env={"OMP_NUM_THREADS": None}).wait_for("ready")
    assert job.end(STOPPING) == 1, job
    if method == "signal":
        assert [kind for _, kind, _ in results(job)] == ["failed", "passed"]
        assert "rank 1 was at events.py:" in job.out


def test_what_a_marked_test_leaves_is_a_leak(run_pytest):
    suite = """
        import pytest, subprocess
        pytestmark = pytest.mark.nccl_spawn(nprocs=1, backend=None)

        def test_leaks():
            subprocess.Popen(["sleep", "200"])

        def test_clean():
            pass
    """
    job = run_pytest(suite, "--fail-on-leak")
    assert job.end() == 1
    assert [each[:2] for each in results(job)] == [
        ("test_leaks", "error"),
        ("test_clean", "passed"),
    ]
    assert "nccl_spawn:" not in job.err


@pytest.mark.clients
@pytest.mark.parametrize("tool", ["pytest-cov", "pytest-cov and xdist", "coverage run"])
@pytest.mark.cold
def test_coverage_sees_what_only_ranks_run(run_pytest, write, tmp_path, tool):
    needs("pytest_cov")
    source = "def by_rank(rank):\n    if rank:\n        return 1\n    return 0\n"
    write(source + "def by_run(rank):\n    return rank\n", "library.py")
    suite = """
        import os, library, nccl_spawn, pytest

        @pytest.mark.nccl_spawn(nprocs=2)
        def test_marked():
            library.by_rank(int(os.environ["RANK"]))

        def test_run():
            def closure(rank):
                return library.by_run(rank)
            nccl_spawn.run(closure)
    """
    settings = f"[run]\nsource = {tmp_path}\nbranch = true\n"
    if tool == "coverage run":
        path = write(settings + "patch = subprocess\n", "settings")
        job = run_pytest(
            suite, python=["-m", "coverage", "run", f"--rcfile={path}", "-m", "pytest"]
        )
    else:
        flags = ["--cov", f"--cov-config={write(settings, 'settings')}", "-k", "not test_run"]
        job = run_pytest(suite, *flags, *["-n1"] * ("xdist" in tool))
    assert job.end() == 0, job
    coverage = [sys.executable, "-m", "coverage"]
    if tool == "coverage run":
        subprocess.run([*coverage, "combine"], cwd=job.folder, check=True)
    report = subprocess.check_output([*coverage, "report", "-m"], cwd=job.folder, text=True)
    missing = {
        line.split()[0].rpartition("/")[2]: line.partition("%")[2].strip()
        for line in report.splitlines()
    }
    assert missing["library.py"] == ("" if tool == "coverage run" else "6"), report
    assert tool != "coverage run" or missing["test_inner.py"] == "", report


@pytest.mark.sim
def test_on_nccl_each_rank_has_its_device_and_a_stuck_one_is_freed(run_pytest, sim):
    suite = """
        import pytest, torch, torch.distributed as dist
        pytestmark = pytest.mark.nccl_spawn(nprocs=2, backend="nccl")

        def test_failed_beside_a_stuck_collective():
            dist.all_reduce(total := torch.ones(1).cuda())
            assert dist.get_rank() == 0
            dist.all_reduce(total)
            total.item()

        def test_failed_by_a_deadlock():
            dist.all_reduce(total := torch.ones(1).cuda())
            if dist.get_rank():
                dist.all_reduce(total)
                total.item()

        def test_skipped_beside_a_stuck_collective():
            dist.all_reduce(total := torch.ones(1).cuda())
            if dist.get_rank():
                pytest.skip("not here")
            dist.all_reduce(total)
            total.item()

        def test_passed():
            assert torch.cuda.current_device() == dist.get_rank()
            dist.all_reduce(total := torch.ones(1).cuda())
            assert total.item() == 2
    """
    job = run_pytest(suite, env=sim)
    assert job.end() == 1, job
    assert [kind for _, kind, _ in results(job)] == ["failed", "failed", "skipped", "passed"], job
    assert "rank 1: assert 1 == 0" in job.out


def test_a_variable_that_a_module_sets_is_there_before_the_ranks_import_torch(run_pytest):
    job = run_pytest("""
        import os, pytest
        was_there = "LEVEL" in os.environ
        os.environ["LEVEL"] = "high"
        size_at_collection = os.environ.get("WORLD_SIZE")

        @pytest.mark.nccl_spawn(nprocs=1)
        def test_it():
            assert (was_there, size_at_collection, os.environ["WORLD_SIZE"]) == (True, None, "1")
    """)
    assert job.end() == 0, job


def test_no_process_is_kept_for_marked_tests_that_are_deselected(run_pytest):
    suite = """
        import psutil, pytest

        @pytest.mark.nccl_spawn(nprocs=1)
        def test_marked():
            pass

        def test_plain():
            assert not psutil.Process().children()
    """
    job = run_pytest(suite, "-k", "plain")
    assert job.end() == 0, job
