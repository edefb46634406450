"""Starts a job and watches it from outside. The benchmarks use this too."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path

import psutil

TESTS = Path(__file__).parent
ROOT = TESTS.parent
WORKLOADS = TESTS / "workloads"
CLI = [sys.executable, "-m", "nccl_spawn"]
JOBS = [sys.executable, "-c", "from nccl_spawn._jobs.command import main; main()"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
SANDBOXED = "JOB_ALONE_IN_SANDBOX" in os.environ and os.getpid() == 1  # see keeper.py
INHERITED_PATH = os.environ.get("PYTHONPATH")  # where the package is, if it is not installed
ENTRIES = ["cli", "start"]
# These only bound a failing run. The second is under the default grace, so a rank that is freed
# only by the final kill fails its test.
STARTUP = 180
STOPPING = 24
# Lines that come and go with the machine's resolver and its load.
NOISE = ["hostname of the client socket", "waiting for the other nodes"]


def until(condition, what, seconds=STARTUP):
    deadline = time.monotonic() + seconds
    while not (value := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"waited {seconds} s for {what() if callable(what) else what}")
        time.sleep(0.005)
    return value


def free_port():
    """A port below those that the kernel hands out, and not one that a parallel run would pick."""
    while True:
        port = 10000 + int.from_bytes(os.urandom(2), "big") % 19000
        with suppress(OSError), socket.create_server(("", port)):
            return port


def needs(module):
    import pytest

    if not find_spec(module):
        pytest.skip(f"needs {module}, from the `clients` extra")


def needs_backend(name):
    import pytest

    if name != "nccl" and pytest.importorskip("torch").__version__ < (2, 14):
        pytest.skip(f"{name} came with torch 2.14")


def told(job, rank=None):
    """What a workload gave to events.tell()."""
    return [each["what"] for each in job.events("told") if rank in (None, each["rank"])]


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def command_of(process):
    try:
        return " ".join(process.cmdline()).strip()
    except psutil.Error:
        return ""


def command(entry, workload, nprocs=2, flags=(), options=None):
    """The command that runs a function of tests/workloads, named as "module.function"."""
    script = [str(WORKLOADS / "main.py"), workload]
    if entry in ("cli", "torchrun"):
        launcher = CLI if entry == "cli" else TORCHRUN
        return [*launcher, f"--nproc-per-node={nprocs}", *flags, *script]
    return [sys.executable, *script, entry, str(nprocs), json.dumps(options or {})]


def meeting(backend, node, host, port, nodes=2):
    if backend == "static":
        return [
            f"--nnodes={nodes}",
            f"--node-rank={node}",
            f"--master-addr={host}",
            f"--master-port={port}",
        ]
    options = f"is_host={int(node == 0)},last_call_timeout=1,keep_alive_interval=1"
    return [
        f"--nnodes={nodes}",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={host}:{port}",
        "--rdzv-id=j",
        f"--rdzv-conf={options}",
    ]


class Job:
    def __init__(self, folder, argv, env=None, terminal=None, events=None, **streams):
        self.folder = Path(folder)
        self.folder.mkdir(parents=True)
        self._is_torchs = not {"mp", TORCHRUN[-1]}.isdisjoint(argv)
        self.events_path = events or self.folder / "events"
        self.events_path.touch()
        environment = {
            **os.environ,
            "JOB_EVENTS": str(self.events_path),
            "JOB_PORT": str(free_port()),
            "PYTHONPATH": os.pathsep.join([str(WORKLOADS), *filter(None, [INHERITED_PATH])]),
            "GLOO_SOCKET_IFNAME": "lo",
            "RES_OPTIONS": "attempts:0",  # else torch's store asks DNS about each of its clients
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_SIM_DIR": str(self.folder),
            **(env or {}),
        }
        keeper = [sys.executable, "-IS", TESTS / "keeper.py", self.folder, str(int(bool(terminal)))]
        with open(self.folder / "out", "wb") as out, open(self.folder / "err", "wb") as err:
            standard = {"stdin": subprocess.DEVNULL, "stdout": out, "stderr": err}
            self._keeper = subprocess.Popen(
                [*keeper, *argv],
                env={name: value for name, value in environment.items() if value is not None},
                cwd=self.folder,
                start_new_session=True,
                **(dict.fromkeys(standard, terminal) if terminal else {**standard, **streams}),
            )
        self.pid = int(until(lambda: self._read("pid"), "the launcher to start"))
        self.began = time.monotonic()

    def _read(self, name):
        try:
            return (self.folder / name).read_text(errors="replace")
        except FileNotFoundError:
            return ""

    @property
    def out(self):
        return self._read("out")

    @property
    def err(self):
        lines = self._read("err").splitlines(keepends=True)
        return "".join(line for line in lines if not any(text in line for text in NOISE))

    @property
    def status(self):
        """The launcher's exit status as a shell shows it, or None while it runs."""
        if text := self._read("status"):
            code = int(text.split()[0])
            return code if code >= 0 else 128 - code
        return None

    @property
    def emptied_at(self):
        return float(self._read("empty"))

    @property
    def report(self):
        return json.loads(self._read("report.json"))

    def events(self, name=None):
        lines = self._read(self.events_path).split("\n")[:-1]
        return [event for event in map(json.loads, lines) if name in (None, event["name"])]

    def ranks(self, name):
        """The ranks that have had this event, once for each time."""
        return sorted(event["rank"] for event in self.events(name))

    def rank_pid(self, rank):
        return [event["pid"] for event in self.events("began") if event["rank"] == rank][-1]

    def until(self, condition, what, seconds=STARTUP):
        def check():
            over = self._keeper.poll() is not None
            value = condition()
            assert value or not over, f"the job ended before {what}\n{self}"
            return value

        return until(check, lambda: f"{what}\n{self}", seconds)

    def wait_for(self, name, count=2):
        self.until(lambda: len(self.events(name)) >= count, f"{count} times {name!r}")
        return self

    def wait_for_output(self, text):
        self.until(lambda: text in self.out + self.err, repr(text))
        return self

    def release(self):
        """Let ranks that wait in events.gate() go on."""
        Path(f"{self.events_path}.gate").touch()

    def processes(self):
        if self._keeper.poll() is not None:
            return []
        with suppress(psutil.Error):
            below = psutil.Process(1 if SANDBOXED else self._keeper.pid).children(recursive=True)
            return [each for each in below if each.pid != self._keeper.pid and is_alive(each)]
        return []

    def commands(self):
        """A process that the kernel is already taking apart has none."""
        return list(filter(None, map(command_of, self.processes())))

    def matching(self, text):
        return [process for process in self.processes() if text in command_of(process)]

    def send(self, signum, processes):
        for process in processes:
            with suppress(psutil.Error):
                process.send_signal(signum)

    def signal(self, signum, pid=None):
        self.send(signum, [each for each in self.processes() if each.pid == (pid or self.pid)])

    def signal_group(self, signum):
        """As a terminal does."""
        if self.status is None:
            with suppress(ProcessLookupError):
                os.killpg(self.pid, signum)

    def pythons(self):
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                found += [process] * ("python" in process.exe())
        return found

    def end(self, seconds=STARTUP):
        """Wait until no process is left, and return the launcher's status."""
        if self._is_torchs and seconds == STOPPING:  # our promise. torch's add an exit of their own
            seconds = STARTUP
        try:
            self._keeper.wait(seconds)
        except subprocess.TimeoutExpired:
            raise TimeoutError(f"the job is still there after {seconds} s\n{self}") from None
        assert "UNDEFINED in real NCCL" not in self.err, self
        return self.status

    def close(self):
        def emptied():
            self.send(signal.SIGKILL, self.processes())
            return self._keeper.poll() is not None

        until(emptied, "the job's processes to die", 30)

    def __repr__(self):
        lines = [f"status {self.status}", self.out[-1500:], self.err[-5000:]]
        lines += [str(event) for event in self.events()[-16:]]
        for process in self.processes()[:20]:
            with suppress(psutil.Error):
                lines.append(f"{process.pid} {process.status()} {command_of(process)[:120]}")
        return "\n".join(lines)
