"""Chooses whether torch aborts NCCL before it crashes the process, at a timeout or an error.

Its abort ends the waits of the rank and its neighbours, which then read wrong values. From torch
2.15 a hook lets us refuse those in time, and without that abort no `finally` would run. The older
backend has no hook, so it must only crash.
"""

import os
from typing import Any

from ..groups import communicators

_NAME, _OLD_NAME = "TORCH_NCCL_ASYNC_ERROR_HANDLING", "NCCL_ASYNC_ERROR_HANDLING"
_ABORT_AND_CRASH, _ONLY_CRASH = "1", "3"  # torchrun's default, and torch's


def choose(c10d: Any, backend: str) -> None:
    """Call before a group is made, which reads the variable. `os.environ` stays as it is."""
    given = os.environ.get(_NAME, os.environ.get(_OLD_NAME, _ABORT_AND_CRASH))
    if given == _ABORT_AND_CRASH and c10d.is_nccl_available():
        wants_older = "legacy" in backend or os.environ.get("TORCH_DIST_USE_NCCL2") == "0"
        is_older = wants_older or communicators.torch_version() < (2, 15)
        os.putenv(_NAME, _ONLY_CRASH if is_older else _ABORT_AND_CRASH)
