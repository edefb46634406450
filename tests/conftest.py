import fcntl
import itertools
import os
import sys
import textwrap
from contextlib import suppress

import pytest

from harness import (
    CLI,
    SANDBOXED,
    SHORT_GRACE,
    Job,
    command,
    free_port,
    hardware,
    meeting,
    simulation,
)
from harness.shell import Terminal
from harness.warm import WarmParents

LEAVE_PROCESSES = ["plain.has_children", "plain.leaves_a_daemon", "ddp.raises_with_children"]


def pytest_addoption(parser):
    parser.addoption("--simulate-gpu", action="store_true", help="for the tests marked gpu")
    parser.addoption("--cold", action="store_true", help="start every job as a user does")


def pytest_configure(config):
    config.option.maxschedchunk = 1  # else tests wait behind a slow one while workers are free
    if hasattr(config, "workerinput"):
        # Linux shares the CPUs out by session. All workers together would get as much as one rank.
        with suppress(PermissionError):
            os.setsid()


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """The slow tests go first. A worker is handed two at the start, so quick ones go between."""
    slow = [each for each in items if each.get_closest_marker("waits")]
    rest = [each for each in items if not each.get_closest_marker("waits")]
    items[:] = [*itertools.chain(*zip(slow, rest, strict=False)), *slow[len(rest) :]]
    items += rest[len(slow) :]


@pytest.fixture(scope="session")
def shared_folder(request, tmp_path_factory):
    """One for all of xdist's workers."""
    own = tmp_path_factory.getbasetemp()
    return own.parent if hasattr(request.config, "workerinput") else own


@pytest.fixture(scope="session")
def warm_parents(request, shared_folder):
    # On Python 3.13.0 the warm parent's forks lose signals, and crash as they exit.
    if request.config.getoption("--cold") or SANDBOXED or sys.version_info >= (3, 13):
        return None
    is_worker = hasattr(request.config, "workerinput")
    return WarmParents(shared_folder, os.getppid() if is_worker else os.getpid())


@pytest.fixture
def spawn(request, tmp_path, warm_parents):
    """Start any command as a job. Whatever a failing test leaves of it is killed."""
    jobs, numbers = [], itertools.count()
    cold = request.node.get_closest_marker("cold")
    warm = None if cold and cold.args != (False,) else warm_parents

    def start(argv, **options):
        options = {"warm": warm, **options}
        jobs.append(Job(tmp_path / f"job{next(numbers)}", list(map(str, argv)), **options))
        return jobs[-1]

    yield start
    for job in reversed(jobs):  # a later one may trace an earlier one, and so keep its zombie
        job.close()


@pytest.fixture
def launch(spawn):
    """Start a workload. Settings go by their variables, so they suit every entry point."""

    def start(entry, workload, nprocs=2, flags=(), options=None, env=None, **streams):
        grace = SHORT_GRACE if workload in LEAVE_PROCESSES else {}
        env = {"NCCL_SPAWN_REPORT": "report.json", **grace, **(env or {})}
        if entry == "torchrun":  # an older one would take 29500, in every test at once
            flags = [f"--master-port={free_port()}", *flags]
        return spawn(command(entry, workload, nprocs, flags, options), env=env, **streams)

    return start


@pytest.fixture
def write(tmp_path):
    def write_script(text, name="script.py"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if not path.exists() or path.read_text() != textwrap.dedent(text):  # a job may read it
            path.write_text(textwrap.dedent(text))
        return path

    return write_script


@pytest.fixture
def python(spawn, write):
    return lambda text, **options: spawn([sys.executable, write(text)], **options)


@pytest.fixture
def cli(spawn, write):
    def start(text, *flags, **options):
        return spawn([*CLI, "--nproc-per-node=2", *flags, write(text)], **options)

    return start


@pytest.fixture
def run_pytest(spawn, write):
    def start(suite, *flags, env=None, python=("-m", "pytest")):
        path = write(suite, "test_inner.py")
        env = {"PYTEST_XDIST_WORKER": None, "COLUMNS": "200", **(env or {})}
        flags = ["-q", "-rA", "--basetemp=temp", "--junitxml=junit.xml", *flags]
        return spawn([sys.executable, *python, path, *flags], env=env)

    return start


@pytest.fixture
def terminal(spawn):
    yield (opened := Terminal(spawn))
    opened.close()


@pytest.fixture
def node(spawn, tmp_path):
    """Start node N of a job. All share one file of events."""
    port = free_port()

    def start(number, backend, work, nprocs=1, flags=(), nodes=2, host="127.0.0.1", env=None):
        flags = [*meeting(backend, number, host, port, nodes), "--report=report.json", *flags]
        argv = (
            command("cli", work, nprocs, flags) if isinstance(work, str) else [*CLI, *flags, work]
        )
        env = {"NCCL_SIM_DIR": str(tmp_path), **(env or {})}
        return spawn(argv, events=tmp_path / "events", env=env)

    start.port = port
    return start


@pytest.fixture(scope="session")
def sim(shared_folder):
    if not simulation.is_available():
        pytest.skip("needs a CUDA 13 build of torch, such as torch==2.14.1")
    with open(shared_folder / "sim.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        return simulation.build(shared_folder / "sim")


@pytest.fixture(scope="session")
def gpu(request):
    """The variables for NCCL on the machine's GPUs, or with --simulate-gpu on one simulated GPU."""
    if request.config.getoption("--simulate-gpu"):
        return {**hardware.SIMULATED, **request.getfixturevalue("sim")}
    if problem := hardware.problem():
        pytest.skip(problem)
    return hardware.REAL


@pytest.fixture(params=["gloo", pytest.param("nccl", marks=pytest.mark.sim)])
def backend(request):
    """The variables that choose the workloads' backend."""
    loaded = request.getfixturevalue("sim") if request.param == "nccl" else {}
    return {"JOB_BACKEND": request.param, **loaded}
