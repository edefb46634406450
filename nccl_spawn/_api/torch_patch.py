"""patch_torch()."""

import sys
import warnings
from importlib import import_module
from typing import Any


def _start_processes(
    fn: Any, args: Any, nprocs: Any, join: Any, daemon: Any, start_method: Any
) -> Any:
    # This runs with torch's globals and defaults.
    import nccl_spawn

    return nccl_spawn.start(fn, args, nprocs, join, daemon, start_method)


def patch_torch() -> None:
    """Make torch.multiprocessing's `spawn` and `start_processes` call start(), in this process.

    It also reaches code that has already imported them by name, and is safe to call twice.
    """
    if sys.platform != "linux":
        warnings.warn("nccl_spawn supervises jobs only on Linux; torch is unchanged", stacklevel=2)
        return
    # The function stays the same object, so every reference follows. `spawn` calls it.
    theirs = import_module("torch.multiprocessing.spawn").start_processes
    old, new = theirs.__code__, _start_processes.__code__
    if old.co_varnames[: old.co_argcount + old.co_kwonlyargcount] != new.co_varnames[:6]:
        raise RuntimeError(
            "cannot patch torch: its start_processes takes other arguments than nccl_spawn.start. "
            "Another library may have wrapped it; call patch_torch() before that one does"
        )
    theirs.__code__ = new
