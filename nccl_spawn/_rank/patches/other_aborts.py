"""Has the whole job know before the script, or torch, aborts a group whose work is unfinished."""

import sys
from collections.abc import Callable
from contextlib import suppress
from functools import partial, wraps
from typing import Any

from ..._system.pristine import thread
from ..groups import communicators, teardown

_in_own_abort: set[int] = set()  # threads


def announcing(original: Callable[..., Any]) -> Callable[..., Any]:
    def abort(owner: Any, /, *args: Any, **kwargs: Any) -> Any:
        teardown.before_own_abort(owner)
        _in_own_abort.add(thread.get_ident())
        try:
            return original(owner, *args, **kwargs)
        finally:
            _in_own_abort.discard(thread.get_ident())

    return abort


def _on_abort(backend: Any) -> None:
    if thread.get_ident() not in _in_own_abort:
        teardown.before_torchs_abort(backend)


def install_for_group(group: Any) -> None:
    """nccl2 aborts by itself at a network error or a timeout, and a blocked read then returns."""
    for backend in communicators.live_nccl([group]):
        with suppress(AttributeError, RuntimeError):  # the older backend has no such hook
            backend.register_abort_hook(communicators.ABORT_HOOK, partial(_on_abort, backend))


def install(c10d: Any) -> None:
    """For NCCL's backends. operations.py does it for ProcessGroup, which scripts subclass."""
    native = vars(sys.modules["torch"]._C._distributed_c10d)
    for kind in (each for name, each in native.items() if name.startswith("ProcessGroupNCCL")):
        for name in ("abort", "_abort"):
            original = getattr(kind, name, None)
            if original and not hasattr(original, "__wrapped__"):
                setattr(kind, name, wraps(original)(announcing(original)))
