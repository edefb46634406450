"""Whether work is queued on the GPUs, and the CUDA graphs that limit when we may ask."""

import sys
from contextlib import suppress
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from ..._system.pristine import thread, time
from ..._system.threads import Flag, unlisted
from .communicators import gpus_in_use, torch_version

_CAPTURE_WAIT = 1.0

_synchronizer: Flag | None = None
_synchronizing_since = 0.0
_probe_lock = thread.allocate_lock()
capturing: "WeakSet[Any]" = WeakSet()
_graphs: "WeakKeyDictionary[Any, bool]" = WeakKeyDictionary()  # whether it holds a collective


def forget() -> None:
    """Start afresh in a forked child, which has no thread of ours and cannot use CUDA."""
    global _synchronizer, _probe_lock
    _synchronizer, _probe_lock = None, thread.allocate_lock()
    capturing.clear()
    _graphs.clear()


def has_cuda() -> bool:
    """With no call, which a test may have mocked."""
    return getattr(sys.modules.get("torch.cuda"), "_initialized", None) is True


def is_busy(patience: float) -> bool:
    """Whether queued work is still unfinished after `patience` seconds."""
    global _synchronizer, _synchronizing_since
    cuda = sys.modules.get("torch.cuda")
    if cuda is None or not cuda.is_initialized() or is_capturing():
        return False
    done = _synchronizer
    if done is None or done.is_set:
        _synchronizing_since = time.monotonic()
        done = _synchronizer = unlisted(_synchronize)
    return not done.wait(patience)


def is_stuck(patience: float) -> bool:
    """The same, but the time counts from an earlier look, and nothing queued since is missed."""
    earlier = _synchronizer
    if earlier and not earlier.wait(_synchronizing_since + patience - time.monotonic()):
        return True
    return is_busy(patience)


def join(seconds: float) -> bool:
    return _synchronizer is None or _synchronizer.wait(seconds)


def _synchronize() -> None:
    cuda = sys.modules["torch.cuda"]
    with _probe_lock, suppress(RuntimeError):  # after a CUDA error there is nothing to wait for
        for device in gpus_in_use():
            if is_capturing():
                return
            if torch_version() >= (2, 2):
                cuda.synchronize(device)
            else:  # there, synchronize holds the GIL
                while not is_capturing() and not cuda.default_stream(device).query():
                    time.sleep(0.005)


def is_capturing() -> bool:
    """A synchronize from any thread would make the capture fail."""
    return bool(capturing)


def before_capture(graph: Any) -> None:
    capturing.add(graph)
    # A probe that takes longer than this is inside CUDA already, which does no harm.
    if _probe_lock.acquire(timeout=_CAPTURE_WAIT):
        _probe_lock.release()


def after_capture(graph: Any, has_collective: bool) -> None:
    _graphs[graph] = has_collective
    capturing.discard(graph)


def free_graphs(all_of_them: bool = False) -> None:
    """NCCL's destroy and abort wait for each graph that holds a collective.

    Only where the script cannot be inside a replay: on its main thread, or in its destroy.
    """
    for graph, has_collective in list(_graphs.items()):
        if (has_collective or all_of_them) and _graphs.pop(graph, None) is not None:
            with suppress(RuntimeError):
                graph.reset()
