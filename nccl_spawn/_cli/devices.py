"""How many devices the ranks will see, and which."""

import os
import subprocess

from .._protocol import settings
from .._system.errors import UsageError

_CUDA = "CUDA_VISIBLE_DEVICES"
# Only torch knows, and the supervisor does not import it. torch.accelerator is new in 2.6.
_COUNT = """
import sys, torch
kind = {"gpu": "cuda", "auto": "accelerator" if hasattr(torch, "accelerator") else "cuda"}
module = getattr(torch, kind.get(sys.argv[1], sys.argv[1]), None)
print(module.device_count() * module.is_available() if hasattr(module, "device_count") else -1)
"""


def count(kind: str, python: str) -> int:
    """`kind` is auto, cpu, gpu, or the name of a device's module in torch, such as xpu."""
    found = 0 if kind == "cpu" else _count(kind, python) if kind.isidentifier() else -1
    if found < 0:
        raise UsageError(
            "--nproc-per-node must be a number, gpu, cpu or auto, or a kind of device such as "
            f"xpu, not {settings.shown(kind)}"
        )
    if not found and kind not in ("auto", "cpu"):
        raise UsageError(f"--nproc-per-node is {kind}, but torch finds no {kind.upper()}")
    return found or len(os.sched_getaffinity(0))


def _count(kind: str, python: str) -> int:
    return int(ask_torch(python, "count the devices for --nproc-per-node", _COUNT, kind))


def ask_torch(python: str, purpose: str, code: str, *words: str) -> str:
    """Return the last line that the code prints."""
    answer = subprocess.run([python, "-c", code, *words], capture_output=True, text=True, cwd="/")
    if answer.returncode:
        reason = answer.stderr.strip().rpartition("\n")[2]
        raise UsageError(f"cannot {purpose}: {reason}")
    return answer.stdout.splitlines()[-1]


def one_for_each(nprocs: int) -> list[dict[str, str]]:
    """The variables under which a rank sees only its own device. On ROCm, HIP's comes first."""
    name = "HIP_VISIBLE_DEVICES" if os.environ.get("HIP_VISIBLE_DEVICES") else _CUDA
    listed = os.environ.get(name, ",".join(map(str, range(nprocs))))
    visible = list(filter(None, map(str.strip, listed.split(","))))
    if len(visible) < nprocs:
        raise UsageError(
            f"--virtual-local-rank needs {nprocs} devices, but {name} is {settings.shown(listed)}"
        )
    return [{"LOCAL_RANK": "0", _CUDA: each, name: each} for each in visible]
