"""One job, as a test sees it."""

import json
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

from .commands import TORCHRUN, WORKLOADS, free_port
from .waiting import STARTUP, STOPPING, is_alive, until

SANDBOXED = "JOB_ALONE_IN_SANDBOX" in os.environ and os.getpid() == 1  # see keeper.py
INHERITED_PATH = os.environ.get("PYTHONPATH")  # where the package is, if it is not installed
# Lines that come and go with the machine's resolver and its load.
NOISE = ["hostname of the client socket", "waiting for the other nodes"]
NANOBIND = r"(nanobind: | - leaked | - \.\.\. skipped).*\n|See \S+refleaks\.html"
STAMP = r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d(?: \S+)?\](?=\n)"
STRAGGLER = r"nccl_spawn: the other ranks wait [^\n]*\n"
STANDSTILL = r"(?s)nccl_spawn: standstill: .*?The job is left as it is\.\n"


def told(job, rank=None):
    """What a workload gave to events.tell()."""
    return [each["what"] for each in job.events("told") if rank in (None, each["rank"])]


def command_of(process):
    try:
        return " ".join(process.cmdline()).strip()
    except psutil.Error:
        return ""


def _start_cold(folder, cwd, argv, environment, has_terminal, streams):
    keeper = [sys.executable, "-IS", Path(__file__).with_name("keeper.py")]
    argv = [*keeper, folder, str(int(has_terminal)), *argv]
    return subprocess.Popen(argv, env=environment, cwd=cwd, start_new_session=True, **streams)


class Job:
    def __init__(
        self, folder, argv, env=None, terminal=None, events=None, warm=None, cwd=None, **streams
    ):
        """`warm` is a WarmParents. Without it the command starts as a user's does."""
        self.folder, self._warm = Path(folder), warm
        self.folder.mkdir(parents=True)
        self._is_torchs = not {"mp", TORCHRUN[-1]}.isdisjoint(argv) and "--wrap" not in argv
        self.events_path = events or self.folder / "events"
        self.events_path.touch()
        environment = {
            **os.environ,
            "JOB_EVENTS": str(self.events_path),
            "JOB_PORT": str(free_port()),
            "PYTHONPATH": os.pathsep.join(map(str, filter(None, [*WORKLOADS, INHERITED_PATH]))),
            "GLOO_SOCKET_IFNAME": "lo",
            "RES_OPTIONS": "attempts:0",  # else torch's store asks DNS about each of its clients
            "NCCL_SOCKET_IFNAME": "lo",
            "NCCL_SIM_DIR": str(self.folder),
            **(env or {}),
        }
        environment = {name: str(value) for name, value in environment.items() if value is not None}
        start = warm.start if warm and warm.can_start(argv, environment) else _start_cold
        with (
            open(os.devnull) as nothing,
            open(self.folder / "out", "wb") as out,
            open(self.folder / "err", "wb") as err,
        ):
            streams = {"stdin": nothing, "stdout": out, "stderr": err, **streams}
            streams = dict.fromkeys(streams, terminal) if terminal else streams
            self._keeper = start(
                self.folder, cwd or self.folder, argv, environment, bool(terminal), streams
            )
        self.pid = int(until(lambda: self._read("pid"), "the launcher to start"))
        self.began = time.monotonic()

    def beside(self, argv):
        return Job(self.folder / f"beside{time.monotonic_ns()}", argv, warm=self._warm)

    def _read(self, name):
        try:
            return (self.folder / name).read_text(errors="replace")
        except FileNotFoundError:
            return ""

    @property
    def out(self):
        return self._read("out")

    @property
    def standstills(self):
        return re.findall(STANDSTILL, re.sub(STAMP, "", self._read("err")))

    @property
    def stragglers(self):
        return re.findall(STRAGGLER, re.sub(STAMP, "", self._read("err")))

    @property
    def err(self):
        """Without our times, or those two, which a busy machine can bring about."""
        text = re.sub(f"{STANDSTILL}|{STRAGGLER}|{STAMP}", "", self._read("err"))
        if self._warm:  # its forks unload no modules
            text = re.sub(NANOBIND, "", text)
        lines = text.splitlines(keepends=True)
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

    def standstill(self):
        return self.until(lambda: self.standstills, "a standstill")[0]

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
        lines = [f"status {self.status}", self.out[-1500:], self._read("err")[-5000:]]
        lines += [str(event) for event in self.events()[-16:]]
        for process in self.processes()[:20]:
            with suppress(psutil.Error):
                lines.append(f"{process.pid} {process.status()} {command_of(process)[:120]}")
        return "\n".join(lines)
