"""Checks that the memory of each GPU that the job used has come back.

It uses NVML, which makes no CUDA context, and open device files. In a container NVML may hide
pids or give the host's, so a missing pid proves nothing, and none of its pids is ever signalled.

Use is found by sampling, so a GPU that a killed rank used only between two samples is missed.
"""

import os
import threading
from collections.abc import Iterable
from contextlib import suppress
from importlib.util import find_spec
from typing import Any, NamedTuple

from .._policy.outcome import Gpu
from .._report import wording
from .._system import device_files
from .._system.pristine import time
from .._system.sweep import Leftover
from .._system.threads import background
from .._system.tree import Tree

DRIVER_WAIT = 3.0
_SLACK = 32 << 20  # far less than any CUDA context
_NO_FIGURE = "NVML gives no memory figure for it"


class _Reading(NamedTuple):
    uuid: str
    minor: int
    used: int | None  # MIG and DGX Spark give no figure
    pids: frozenset[int]


class GpuCheck:
    """All calls to the driver are on one thread, since a wedged driver blocks them for good."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self._thread: threading.Thread | None = None
        self._wake = threading.Event()
        self._survivors: set[int] | None = None
        self._nvml: Any = None
        self._before: dict[int, _Reading] = {}
        self._ours: dict[int, set[int]] = {}  # by each GPU that we used: our pids that NVML listed
        self._opened: set[int] = set()
        self._wait = DRIVER_WAIT
        self._verdicts: tuple[Gpu, ...] | None = None

    def start(self) -> None:
        if device_files.has_driver():
            with suppress(RuntimeError):
                self._thread = background("GPU check", self._run)

    def sample_soon(self, pids: Iterable[int] = ()) -> None:
        """The open files of `pids` are read now, since they may be gone when the thread runs."""
        if self._thread:
            self._opened.update(device_files.holders(pids))
            self._wake.set()

    def finish(self, survivors: Iterable[Leftover], is_hurried: bool = False) -> tuple[Gpu, ...]:
        if self._thread is None:
            return ()
        self._wait = DRIVER_WAIT / 6 if is_hurried else DRIVER_WAIT
        self._survivors = {each.pid for each in survivors}
        self._wake.set()
        self._thread.join(self._wait * 4 / 3)
        if self._verdicts is None:
            return tuple(Gpu(n, None, "unknown", "the driver did not answer") for n in self._ours)
        return self._verdicts

    def _run(self) -> None:
        if find_spec("pynvml"):
            import pynvml

            with suppress(pynvml.NVMLError):
                pynvml.nvmlInit()
                self._nvml = pynvml
        self._before = self._read()
        pause = 0.25
        while self._survivors is None:
            self._wake.clear()
            self._sample()
            if self._survivors is None:
                self._wake.wait(pause)
            pause = min(1.5 * pause, 30)
        deadline = time.monotonic() + self._wait
        while True:
            self._verdicts = self._judge(self._survivors)
            awaited = (gpu for gpu in self._verdicts if gpu.detail != _NO_FIGURE)
            settled = not self._nvml or all(gpu.state == "freed" for gpu in awaited)
            if settled or time.monotonic() > deadline:
                break
            time.sleep(0.05)
        if self._nvml:
            with suppress(self._nvml.NVMLError):
                self._nvml.nvmlShutdown()

    def _read(self) -> dict[int, _Reading]:
        nvml, readings = self._nvml, {}
        if nvml is None:
            return {}

        def ask(question: Any, default: Any, *about: Any) -> Any:
            try:
                return question(*about)
            except nvml.NVMLError:
                return default

        for number in range(ask(nvml.nvmlDeviceGetCount, 0)):
            with suppress(nvml.NVMLError):
                device = nvml.nvmlDeviceGetHandleByIndex(number)
                users = ask(nvml.nvmlDeviceGetComputeRunningProcesses, [], device)
                memory = ask(nvml.nvmlDeviceGetMemoryInfo, None, device)
                readings[number] = _Reading(
                    os.fsdecode(nvml.nvmlDeviceGetUUID(device)),
                    ask(nvml.nvmlDeviceGetMinorNumber, -1, device),
                    None if memory is None else memory.used,
                    frozenset(user.pid for user in users),
                )
        return readings

    def _sample(self) -> None:
        pids = {process.pid for process in self._tree.members()}
        self._opened.update(device_files.holders(pids))
        for number, now in self._read().items():
            before = self._before.get(number, now).used
            may_have_grown = now.used is None or before is None or now.used > before + _SLACK
            # CUDA opens the file of every visible GPU, so an open file alone is not use.
            if now.pids & pids or (may_have_grown and now.minor in self._opened):
                self._ours.setdefault(number, set()).update(now.pids & pids)

    def _judge(self, survivors: set[int]) -> tuple[Gpu, ...]:
        holders = device_files.holders(survivors)
        if self._nvml is None:
            advice = "NVML is not available; install nvidia-ml-py to check"
            return tuple(
                _held(minor, None, holders[minor])
                if minor in holders
                else Gpu(minor, None, "unknown", advice)
                for minor in sorted(self._opened)
                if minor in holders or len(self._opened) <= len(_visible()) or _may_use(minor, None)
            )
        readings = self._read()
        for number, now in readings.items():
            if now.used is None and now.minor in holders.keys() | self._opened:
                self._ours.setdefault(number, set())
        # NCCL opens every GPU. Where NVML shows our pids, those tell which we have used.
        is_listed = any(self._ours.values())
        own = (n for n, pids in self._ours.items() if pids or not is_listed)
        own = (n for n in own if is_listed or _may_use(n, self._before.get(n)))
        return tuple(self._judge_one(n, readings.get(n), holders) for n in sorted(own))

    def _judge_one(self, number: int, now: _Reading | None, holders: dict[int, set[int]]) -> Gpu:
        if now is None:
            return Gpu(number, None, "unknown", "NVML no longer answers for it")
        ours = self._ours[number]
        if held := (now.pids & ours) | holders.get(now.minor, set()):
            return _held(number, now.uuid, held)
        before = self._before.get(number)
        if now.used is None:
            return Gpu(number, now.uuid, "unknown", _NO_FIGURE)
        extra = now.used - ((before.used or 0) if before else 0)
        if extra <= _SLACK:
            return Gpu(number, now.uuid, "freed", "")
        more = f"{wording.size(extra)} more is in use than at launch"
        if ours and now.pids:  # NVML showed our pids and now shows only others
            return Gpu(number, now.uuid, "freed", f"{more}, by other processes")
        return Gpu(number, now.uuid, "unknown", f"{more}, and NVML does not say by whom")


def _visible() -> list[str]:
    return list(filter(None, map(str.strip, os.environ.get("CUDA_VISIBLE_DEVICES", "").split(","))))


def _may_use(number: int, reading: _Reading | None) -> bool:
    """CUDA numbers GPUs of one kind as NVML does. A MIG instance's id does not tell its GPU."""

    def may_mean_it(name: str) -> bool:
        if name.isdecimal():
            return int(name) == number
        return not reading or not name.startswith("GPU-") or reading.uuid.startswith(name)

    return not _visible() or any(map(may_mean_it, _visible()))


def _held(number: int, uuid: str | None, pids: Iterable[int]) -> Gpu:
    holders = tuple(sorted(pids))
    return Gpu(number, uuid, "held", f"by pid {', '.join(map(str, holders))}", holders)
