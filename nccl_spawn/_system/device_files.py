"""Who has a GPU's device file open. Unlike NVML's list of pids, that also works in a container."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress

FOLDER = "/dev"
_GPU = r"nvidia(\d+)"


def has_driver() -> bool:
    return any(os.path.exists(f"{FOLDER}/{name}") for name in ("nvidiactl", "dxg"))  # or WSL


def minors() -> list[int]:
    return sorted(
        int(match[1]) for name in os.listdir(FOLDER) if (match := re.fullmatch(_GPU, name))
    )


def holders(pids: Iterable[int]) -> dict[int, set[int]]:
    """Those of these that have each GPU's file open, by minor number."""
    found: dict[int, set[int]] = {}
    device = re.compile(f"{re.escape(FOLDER)}/{_GPU}")
    for pid in pids:
        with suppress(OSError):
            for fd in os.listdir(f"/proc/{pid}/fd"):
                with suppress(OSError):
                    if match := device.fullmatch(os.readlink(f"/proc/{pid}/fd/{fd}")):
                        found.setdefault(int(match[1]), set()).add(pid)
    return found
