"""Lists, drains and aborts torch's communicators. Every use of a private name for that is here.

Nothing in this file imports torch: the user's script decides when that happens.
"""

import gc
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any

from .._protocol.groups import Counts, GroupKey
from .._system.pristine import thread, time
from .._system.threads import Flag, unlisted

C10D = "torch.distributed.distributed_c10d"

aborted = False
_aborted_backends: dict[int, Any] = {}  # by id
_abort_threads: list[Flag] = []
_abort_lock = thread.RLock()
_synchronizer: Flag | None = None


def forget() -> None:
    """Start afresh in a forked child, which has none of these threads."""
    global aborted, _abort_lock, _synchronizer
    aborted, _abort_lock, _synchronizer = False, thread.RLock(), None
    _abort_threads.clear()


def torch_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))


def _registry() -> Any:
    return getattr(getattr(sys.modules.get(C10D), "_world", None), "pg_map", ())


def groups() -> list[Any]:
    return list(_registry())


def stores() -> list[Any]:
    return [entry[1] for entry in dict(_registry()).values()]


def is_live(group: Any) -> bool:
    """None stands for all groups."""
    return bool(_registry()) if group is None else group in _registry()


def forgotten_groups() -> list[Any]:
    """Groups that an old torch's destroy dropped without ending, and that someone still holds."""
    if C10D not in sys.modules or torch_version() >= (2, 4):
        return []
    # The collector does not track them, so look at what the tracked objects refer to.
    held = gc.get_referents(*gc.get_objects())
    for frame in sys._current_frames().values():
        while frame:
            held += frame.f_locals.values()
            frame = frame.f_back  # type: ignore[assignment]
    base = sys.modules[C10D].ProcessGroup
    return list({id(each): each for each in held if issubclass(type(each), base)}.values())


def backends(of: Iterable[Any]) -> list[Any]:
    found: dict[int, Any] = {}
    for group in of:
        own = []
        with suppress(AttributeError, RuntimeError):
            own = [group._get_backend(device) for device in group._device_types]
        for backend in own or [group]:  # a group written in Python is its own backend
            # TORCH_DISTRIBUTED_DEBUG=DETAIL adds a wrapper whose abort may do nothing.
            backend = getattr(backend, "wrapped_pg", backend)
            found[id(backend)] = backend
    return list(found.values())


def kind(backend: Any) -> str:
    name = type(backend).__name__.lower()
    return next((each for each in ("nccl", "gloo", "mpi") if f"group{each}" in name), "other")


def has_nccl(of: Iterable[Any]) -> bool:
    return any(kind(backend) == "nccl" for group in of for backend in backends([group]))


def counts() -> Counts:
    found = {}
    for group in groups():
        with suppress(AttributeError, KeyError, RuntimeError):  # it may be destroyed meanwhile
            world = sys.modules[C10D]._world
            ranks = list(world.pg_group_ranks[group])
            name, members = str(world.pg_names[group]), zlib.crc32(repr(ranks).encode())
            for backend in backends([group]):
                if len(ranks) > 1 and kind(backend) in ("nccl", "gloo"):
                    key = GroupKey(kind(backend), name, members)
                    found[key] = backend._get_sequence_number_for_group()
    return found


def uses_gpu() -> bool:
    cuda = sys.modules.get("torch.cuda")
    return cuda is not None and cuda.is_initialized()


def gpu_busy(patience: float) -> bool:
    """Whether queued GPU work is still unfinished after `patience` seconds."""
    global _synchronizer
    if not uses_gpu():
        return False
    done = _synchronizer
    if done is None or done.is_set:
        done = _synchronizer = unlisted(_synchronize)
    return not done.wait(patience)


def _synchronize() -> None:
    cuda = sys.modules["torch.cuda"]
    with suppress(RuntimeError):  # after a CUDA error there is nothing to wait for
        for device in range(cuda.device_count()):
            if not sys.modules["torch"]._C._cuda_hasPrimaryContext(device):
                continue
            if torch_version() >= (2, 2):
                cuda.synchronize(device)
            else:  # there, synchronize holds the GIL
                while not cuda.default_stream(device).query():
                    time.sleep(0.005)


def abortable(of: Iterable[Any]) -> list[Any]:
    # Gloo's abort does nothing, and MPI's ends the whole job.
    return [b for b in backends(of) if kind(b) in ("nccl", "other") and not was_aborted(b)]


def was_aborted(backend: Any) -> bool:
    return id(backend) in _aborted_backends


def abort(targets: Iterable[Any]) -> None:
    """Start the aborts, all at once: one at a time, each can wait for another's stuck kernel."""
    with _abort_lock:
        for backend in targets:
            if not was_aborted(backend):
                _aborted_backends[id(backend)] = backend
                _abort_threads.append(unlisted(partial(_abort_one, backend)))


def _abort_one(backend: Any) -> None:
    # In this order: from torch 2.6, _shutdown still exists but is the graceful call.
    for name in ("abort", "_shutdown", "_abort"):
        if hasattr(backend, name):
            with _waiting_outside_torch(backend), suppress(RuntimeError):
                getattr(backend, name)()
            return


@contextmanager
def _waiting_outside_torch(backend: Any) -> Iterator[None]:
    """Keep the abort of an nccl2 backend from blocking the others.

    It calls NCCL under a lock that split groups share, and NCCL then waits for their stuck
    kernels. Inside an NCCL group call an abort only sets its flag, and the group's end waits.
    """
    nccl = _nccl_library() if type(backend).__name__.endswith(("NCCL2", "NCCLLazy")) else None
    if nccl:
        nccl.ncclGroupStart()
    try:
        yield
    finally:
        if nccl:
            nccl.ncclGroupEnd()


def _nccl_library() -> Any:
    """The NCCL that torch has loaded; None if it is linked statically."""
    import ctypes

    for name in (None, "libnccl.so.2"):
        with suppress(OSError):
            if hasattr(library := ctypes.CDLL(name, mode=os.RTLD_NOLOAD), "ncclGroupStart"):
                return library
    return None


def join_aborts(seconds: float) -> bool:
    """Return whether all aborts have finished."""
    deadline = time.monotonic() + seconds
    with _abort_lock:
        threads = _abort_threads[:] = [each for each in _abort_threads if not each.is_set]
    return all(done.wait(deadline - time.monotonic()) for done in threads)


def join_threads(seconds: float) -> bool:
    """Return whether none of our threads is inside torch any more."""
    return join_aborts(seconds) and (_synchronizer is None or _synchronizer.wait(seconds))


def end_what_destroy_leaves(of: Iterable[Any]) -> None:
    """End the backends that this torch's destroy_process_group only forgets."""
    for backend in abortable(of):
        if kind(backend) == "nccl" and torch_version() < (2, 4):
            abort([backend])  # these versions have no other way, and their destructor does it too
        elif kind(backend) == "other" and torch_version() < (2, 7) and hasattr(backend, "shutdown"):
            backend.shutdown()
