"""Lists, counts and aborts torch's communicators. Every use of a private name for that is here.

Nothing in this file imports torch: the user's script decides when that happens.

A communicator that torch is still creating, or that was made outside c10d, cannot be aborted. Up to
NCCL 2.25 an abort takes 0.2 s for each queued collective, and its progress cannot be seen.
"""

import gc
import os
import sys
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from typing import Any, NamedTuple

from ..._protocol.frames import outwards
from ..._protocol.groups import UNCOUNTED, Counts, GroupKey
from ..._system.pristine import thread, time
from ..._system.threads import Flag, tops_of_others, unlisted

C10D = "torch.distributed.distributed_c10d"
ABORT_HOOK = 0x6E63636C  # the number under which torch keeps ours

aborted = False  # what aborted() answers
spoiled = False  # NCCL work was outstanding at an abort, so tensors may be wrong
miscounted: set[GroupKey] = set()
_aborted_backends: dict[int, Any] = {}  # by id
_given_up: dict[int, Any] = {}  # those whose kernels were told to end, or torch is about to
_destroyed_now: set[int] = set()  # ids of backends
_abort_threads: list[Flag] = []
_abort_lock = thread.RLock()


def forget() -> None:
    """Start afresh in a forked child, which has none of these threads."""
    global aborted, spoiled, _abort_lock
    aborted, spoiled, _abort_lock = False, False, thread.RLock()
    _abort_threads.clear()
    _destroyed_now.clear()


def torch_version() -> tuple[int, ...]:
    return tuple(map(int, sys.modules["torch"].__version__.split(".")[:2]))


def _registry() -> Any:
    return getattr(getattr(sys.modules.get(C10D), "_world", None), "pg_map", ())


def groups() -> list[Any]:
    return list(_registry())


def default_group() -> Any:
    return sys.modules[C10D].GroupMember.WORLD


def stores() -> list[Any]:
    return [entry[1] for entry in dict(_registry()).values()]


def is_live(group: Any) -> bool:
    """None stands for all groups."""
    return bool(_registry()) if group is None else group in _registry()


def is_made(group: Any) -> bool:
    """torch lists a new group before it lists the members."""
    return group in sys.modules[C10D]._world.pg_group_ranks


def forgotten_groups() -> list[Any]:
    """Groups that an old torch's destroy dropped without ending, and that someone still holds."""
    if C10D not in sys.modules or torch_version() >= (2, 4):
        return []
    # The collector does not track them, so look at what the tracked objects refer to.
    held = gc.get_referents(*gc.get_objects())
    for top in [sys._getframe(1), *tops_of_others().values()]:
        held += (value for frame in outwards(top) for value in frame.f_locals.values())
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


def keys(group: Any) -> dict[GroupKey, Any]:
    """A group's NCCL and Gloo backends. None, if it has no peers or has just been destroyed."""
    with suppress(AttributeError, KeyError, RuntimeError):
        world = sys.modules[C10D]._world
        ranks = list(world.pg_group_ranks[group])
        facts = str(world.pg_names[group]), zlib.crc32(repr(ranks).encode()), len(ranks)
        own = {GroupKey(kind(backend), *facts): backend for backend in backends([group])}
        return {k: each for k, each in own.items() if k.size > 1 and k.backend in ("nccl", "gloo")}
    return {}


def count(backend: Any) -> int:
    with suppress(AttributeError, RuntimeError):  # nccl-lazy has none
        return int(backend._get_sequence_number_for_group())
    return UNCOUNTED


def counts() -> Counts:
    return {
        key: UNCOUNTED if key in miscounted else count(backend)
        for group in groups()
        for key, backend in keys(group).items()
    }


def timeouts() -> dict[GroupKey, Any]:
    keyed = (each for group in groups() for each in keys(group).items())
    return {key: getattr(getattr(each, "options", None), "_timeout", None) for key, each in keyed}


def all_counts() -> list[int]:
    """Cheaper than counts(), and of every backend."""
    return list(map(count, backends(groups())))


def counts_messages(key: GroupKey) -> bool:
    """Whether each send and receive raises the count."""
    return key.backend == "gloo" and torch_version() >= (2, 2)


def seats(group: Any) -> list[int]:
    """Its members' numbers in the default group."""
    return list(sys.modules[C10D]._world.pg_group_ranks[group])


def own_seat() -> int | None:
    group = default_group() if is_live(None) else None
    return None if group is None else int(group.rank())


class Status(NamedTuple):
    """The numbers of a group's last operations. Collectives and messages are numbered apart."""

    queued: int
    ended: int


def raw_status() -> list[bytes]:
    """What torch's own watchdog has seen end. With no entries asked for, this calls no CUDA."""
    native = sys.modules["torch"]._C._distributed_c10d
    dumps = (getattr(native, f"_dump_{name}_trace_json", None) for name in ("nccl", "fr"))
    return [*(dump(False, True) if dump else b"{}" for dump in dumps), _raw_nccl2_status()]


def _raw_nccl2_status() -> bytes:
    try:
        native = sys.modules["torch"]._C._distributed_c10d
        return bytes(native._dump_fr_trace_json(False, True, backend="nccl2"))
    except (AttributeError, TypeError):
        return b"{}"


def nccl_status() -> dict[GroupKey, Status]:
    """Empty without the flight recorder: up to torch 2.9, and for nccl2 before torch 2.16."""
    import json

    listed = json.loads(raw_status()[0]).get("pg_status", {})
    found = {}
    for key, backend in (each for group in groups() for each in keys(group).items()):
        if key.backend == "nccl" and (each := listed.get(str(getattr(backend, "uid", None)))):
            found[key] = _status(each, 0)
    return found | _nccl2_status()


def _nccl2_status() -> dict[GroupKey, Status]:
    """It numbers from 0, and messages among the collectives. A group with those is left out."""
    import json

    dump = json.loads(_raw_nccl2_status())
    listed = dump.get("pg_status", {}).items()
    named = {dump["pg_config"].get(at, {}).get("name"): _status(each, 1) for at, each in listed}
    on_nccl = ((key, n) for key, n in counts().items() if key.backend == "nccl")
    return {key: each for key, n in on_nccl if (each := named.get(key.name)) and each.queued == n}


def _status(listed: dict[str, str], first: int) -> Status:
    steps = "enqueued", "completed"
    return Status(*(int(listed[f"last_{step}_collective"]) + first for step in steps))


def live_nccl(of: Iterable[Any] | None = None) -> list[Any]:
    """The NCCL backends that have not been aborted, and are not being destroyed."""
    return [each for each in abortable(groups() if of is None else of) if kind(each) == "nccl"]


def abortable(of: Iterable[Any]) -> list[Any]:
    # Gloo's abort does nothing, and MPI's ends the whole job.
    return [b for b in backends(of) if kind(b) in ("nccl", "other") and not _is_ending(b)]


def _is_ending(backend: Any) -> bool:
    return was_aborted(backend) or id(backend) in _destroyed_now


@contextmanager
def being_destroyed(of: list[Any]) -> Iterator[None]:
    """An abort would queue behind the destroy, and then use a communicator that is freed."""
    ids = set(map(id, of))
    with _abort_lock:
        _destroyed_now.update(ids)
    try:
        yield
    finally:
        _destroyed_now.difference_update(ids)


def remove_abort_hooks(of: Iterable[Any]) -> None:
    """Before we end them. torch may call or free a hook on a thread that cannot get the GIL."""
    for backend in (each for each in of if kind(each) == "nccl"):
        with suppress(AttributeError, RuntimeError):
            backend.unregister_abort_hook(ABORT_HOOK)


def was_aborted(backend: Any) -> bool:
    return id(backend) in _aborted_backends


def abort(targets: Iterable[Any]) -> None:
    """Start the aborts, all at once: one at a time, each can wait for another's stuck kernel."""
    with _abort_lock:
        for backend in targets:
            if not _is_ending(backend):
                _aborted_backends[id(backend)] = backend
                _abort_threads.append(unlisted(partial(_abort_one, backend)))


def give_up(backend: Any) -> None:
    _given_up[id(backend)] = backend


def are_all_given_up() -> bool:
    return all(id(each) in _given_up for each in backends(groups()) if kind(each) == "nccl")


def keep_for_good(backend: Any) -> None:
    """After a network error torch's watchdog sleeps for a minute, and the destructor joins it."""
    import ctypes

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(backend))


def gpus_in_use() -> Iterator[int]:
    torch = sys.modules["torch"]
    return filter(torch._C._cuda_hasPrimaryContext, range(torch.cuda.device_count()))


def _abort_one(backend: Any) -> None:
    # A new thread's device is 0. NCCL sets it again as it ends, which would make a context there.
    if kind(backend) == "nccl":
        with suppress(RuntimeError, StopIteration):
            sys.modules["torch.cuda"].set_device(next(gpus_in_use()))
    # In this order: from torch 2.6, _shutdown still exists but is the graceful call.
    for name in ("abort", "_shutdown", "_abort"):
        if hasattr(backend, name):
            with _waiting_outside_torch(backend), suppress(RuntimeError):
                getattr(backend, name)()
                give_up(backend)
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


@contextmanager
def without_shutdown() -> Iterator[None]:
    """Makes one destroy only forget its groups: after an abort, shutdown can block for a minute."""
    c10d = sys.modules[C10D]
    places = [(c10d.ProcessGroup, "shutdown"), (c10d, "_shutdown_backend")]
    saved = [(owner, name, vars(owner)[name]) for owner, name in places if name in vars(owner)]
    for owner, name, _ in saved:
        setattr(owner, name, lambda group: None)
    try:
        yield
    finally:
        for owner, name, original in saved:
            setattr(owner, name, original)


def end_what_destroy_leaves(of: Iterable[Any]) -> None:
    """End the backends that this torch's destroy_process_group only forgets."""
    for backend in abortable(of):
        if kind(backend) == "nccl" and torch_version() < (2, 4):
            abort([backend])  # these versions have no other way, and their destructor does it too
        elif kind(backend) == "other" and torch_version() < (2, 7) and hasattr(backend, "shutdown"):
            backend.shutdown()
