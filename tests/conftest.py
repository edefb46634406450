import itertools
import sys
import textwrap

import pytest

import hardware
import simulation
from harness import CLI, Job, command, free_port, meeting
from shell import Terminal


def pytest_addoption(parser):
    parser.addoption("--simulate-gpu", action="store_true", help="for the tests marked gpu")


@pytest.fixture
def spawn(tmp_path):
    """Start any command as a job. Whatever a failing test leaves of it is killed."""
    jobs, numbers = [], itertools.count()

    def start(argv, **options):
        jobs.append(Job(tmp_path / f"job{next(numbers)}", list(map(str, argv)), **options))
        return jobs[-1]

    yield start
    for job in reversed(jobs):  # a later one may trace an earlier one, and so keep its zombie
        job.close()


@pytest.fixture
def launch(spawn):
    """Start a workload. Settings go by their variables, so they suit every entry point."""

    def start(entry, workload, nprocs=2, flags=(), options=None, env=None, **streams):
        env = {"NCCL_SPAWN_REPORT": "report.json", **(env or {})}
        if entry == "torchrun":  # an older one would take 29500, in every test at once
            flags = [f"--master-port={free_port()}", *flags]
        return spawn(command(entry, workload, nprocs, flags, options), env=env, **streams)

    return start


@pytest.fixture
def write(tmp_path):
    def write_script(text, name="script.py"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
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

    def start(
        number, backend, work, nprocs=1, flags=(), nodes=2, host="127.0.0.1", prefix=(), env=None
    ):
        flags = [*meeting(backend, number, host, port, nodes), "--report=report.json", *flags]
        argv = (
            command("cli", work, nprocs, flags) if isinstance(work, str) else [*CLI, *flags, work]
        )
        env = {"NCCL_SIM_DIR": str(tmp_path), **(env or {})}
        return spawn([*prefix, *argv], events=tmp_path / "events", env=env)

    start.port = port
    return start


@pytest.fixture(scope="session")
def sim(tmp_path_factory):
    if not simulation.is_available():
        pytest.skip("needs a CUDA 13 build of torch, such as torch==2.14.1")
    return simulation.build(tmp_path_factory.mktemp("sim"))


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
