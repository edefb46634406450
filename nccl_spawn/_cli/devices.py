"""How many devices the ranks will see, and which."""

import os
import subprocess

from .._protocol import settings
from .._system.errors import UsageError

# Only torch knows, and the supervisor does not import it. torch.accelerator is new in 2.6.
_COUNT = """
import sys, torch
kind = {"gpu": "cuda", "auto": "accelerator" if hasattr(torch, "accelerator") else "cuda"}
module = getattr(torch, kind.get(sys.argv[1], sys.argv[1]), None)
print(module.device_count() * module.is_available() if hasattr(module, "device_count") else -1)
"""


def count(kind: str, python: str) -> int:
    """`kind` is auto, cpu, gpu, or the name of a device's module in torch, such as xpu."""
    found = 0 if kind == "cpu" else _ask_torch(kind, python) if kind.isidentifier() else -1
    if found < 0:
        raise UsageError(
            "--nproc-per-node must be a number, gpu, cpu or auto, or a kind of device such as "
            f"xpu, not {settings.shown(kind)}"
        )
    if not found and kind not in ("auto", "cpu"):
        raise UsageError(f"--nproc-per-node is {kind}, but torch finds no {kind.upper()}")
    return found or len(os.sched_getaffinity(0))


def _ask_torch(kind: str, python: str) -> int:
    answer = subprocess.run([python, "-c", _COUNT, kind], capture_output=True, text=True, cwd="/")
    if answer.returncode:
        reason = answer.stderr.strip().rpartition("\n")[2]
        raise UsageError(f"cannot count the devices for --nproc-per-node: {reason}")
    return int(answer.stdout.split()[-1])


def one_for_each(nprocs: int) -> list[str]:
    listed = os.environ.get("CUDA_VISIBLE_DEVICES")
    if listed is None:
        return list(map(str, range(nprocs)))
    visible = list(filter(None, map(str.strip, listed.split(","))))
    if len(visible) < nprocs:
        raise UsageError(
            f"--virtual-local-rank needs {nprocs} devices, "
            f"but CUDA_VISIBLE_DEVICES is {settings.shown(listed)}"
        )
    return visible
