"""Whether the main thread is blocked, and in what. Nothing here signals it or calls CUDA."""

import sys
import threading
from collections.abc import Collection, Mapping
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType
from typing import Any, Literal, NamedTuple

from ..._protocol.frames import is_ours, module_of, outwards
from ..._protocol.sightings import INIT, Entrance
from ..._system.threads import tops_of_others
from .. import rendezvous
from ..current import CurrentRank
from ..groups import communicators
from . import calls, ledger

# Native code under these waits for collectives of its own.
_COMMUNICATING = (
    *("torch.autograd", "torch.nn.parallel", "torch._ops", "torch.distributed.utils"),
    *("torch.distributed._functional_collectives", "torch.distributed.algorithms"),
)
# Under these, or in a call of one of these names, a thread that does not move waits for the GPU.
_READING = (*_COMMUNICATING, communicators.C10D, "torch._tensor", "torch.cuda", "torch.accelerator")
_READS = {"item", "tolist", "numpy", "cpu", "cuda", "to", "copy_", "nonzero", "synchronize"}
_READS |= {"float", "int", "bool", "tensor", "as_tensor", "equal", "allclose", "_foreach_copy_"}
_JOINING = ("threading", "concurrent.futures._base", "concurrent.futures.thread")
_CALLEES = {"LOAD_ATTR", "LOAD_METHOD", "LOAD_GLOBAL", "LOAD_NAME"}


class Probe:
    """Tells whether the main thread has run any Python.

    Its stack cannot: a loop is nearly always found at the one line where it gives up the GIL. So
    we leave it a pending call, which Python makes before its next bytecodes. The call is libc's,
    so it cannot raise or be traced, and unlike a signal it interrupts no system call.
    """

    def __init__(self) -> None:
        import ctypes

        self._libc = libc = ctypes.PyDLL(None)
        libc.malloc.restype = ctypes.c_void_p
        self._semaphore = ctypes.c_void_p(libc.malloc(64))  # never freed, as the call may be late
        libc.sem_init(self._semaphore, 0, 0)
        self._add = ctypes.pythonapi["Py_AddPendingCall"]
        self._is_set = False

    def has_run(self) -> bool:
        """Since the last time that this was true."""
        if self._is_set and self._libc.sem_trywait(self._semaphore) != 0:
            return False
        self._is_set = self._add(self._libc.sem_post, self._semaphore) == 0
        return True


class Block(NamedTuple):
    """What a main thread that does not move is waiting for."""

    calls: tuple[ledger.Call, ...] = ()  # that have not returned
    work: Any = None
    gpu: Literal["stream", "device"] | None = None
    native: bool = False  # perhaps Gloo collectives that native code has made
    entrance: Entrance | None = None  # it makes the first group
    new_group: tuple[str, tuple[int, ...]] | None = None  # its name, and its members' seats
    # With none of these it is in torch.distributed, but we cannot tell whom it awaits.


def main_frame(rank: CurrentRank) -> FrameType | None:
    return sys._current_frames().get(rank.main_thread)


def polls(rank: CurrentRank) -> bool:
    """Whether it waits in a loop of ours, where Python runs but the script does not."""
    return bool(rank.draining_since) or (
        not communicators.is_live(None) and bool(_entrance(main_frame(rank)))
    )


def block_of(rank: CurrentRank) -> Block | None:
    top = main_frame(rank)
    if top is None or rank.debugging:
        return None
    if rank.draining_since:
        return Block(gpu="device")
    if not communicators.is_live(None):
        return Block(entrance=entrance) if (entrance := _entrance(top)) else None
    if unreturned := calls.unreturned(top):
        return Block(calls=tuple(unreturned))
    if awaited := calls.awaited_work(top):
        return Block(work=awaited[0])
    if made := new_group(top):
        return Block(new_group=made)
    module, name = module_of(top), callee(top.f_code, top.f_lasti)
    if module.startswith(_READING) or name is None or name in _READS:
        gpu: Literal["stream", "device"] = "device" if _syncs_device(top) else "stream"
        has_nccl = any(book.is_nccl for book in ledger.books())
        block = Block(gpu=gpu if has_nccl else None, native=module.startswith(_COMMUNICATING))
        if block.gpu or block.native:
            return block
    is_wait = calls.outside(top) is not top or module == "torch.futures"
    return Block() if is_wait or module.startswith("torch.distributed.") else None


def awaits_peers(rank: CurrentRank) -> bool:
    block = block_of(rank)
    return block is not None and bool(block.calls or block.work is not None or block.native)


def may_communicate(top: FrameType) -> bool:
    """Whether native code under it may be waiting for collectives."""
    return module_of(top).startswith((*_COMMUNICATING, communicators.C10D, "torch.futures"))


def is_at_a_read(top: FrameType) -> bool:
    """Whether its call is one that reads from the GPU, or waits until that can be done."""
    is_torchs = module_of(top).startswith("torch.") and top.f_code.co_name == "synchronize"
    return is_torchs or callee(top.f_code, top.f_lasti) in _READS - {"cuda"}


def may_copy_in_place(top: FrameType) -> bool:
    return callee(top.f_code, top.f_lasti) in (None, "copy_", "_foreach_copy_")


def call_name(rank: CurrentRank) -> str:
    """The function of torch's that the script has called, or else what its own line calls."""
    if (top := main_frame(rank)) is None:
        return ""
    top = calls.outside(top)
    theirs = (frame for frame in outwards(top) if not is_ours(frame.f_code.co_filename))
    torchs = takewhile(lambda frame: module_of(frame).startswith("torch."), theirs)
    names = [frame.f_code.co_name for frame in torchs if frame.f_code.co_name != "wrapper"]
    return names[-1] if names else callee(top.f_code, top.f_lasti) or "a read of the GPU"


def awaited_thread(rank: CurrentRank, top: FrameType | None, among: Collection[int]) -> int | None:
    """The one of these that the main thread cannot go on without."""
    if rank.awaits_saves:
        return next(iter(among), None)
    tops = tops_of_others()
    for frame in takewhile(lambda each: module_of(each) in _JOINING, outwards(top)):
        name, given = frame.f_code.co_name, frame.f_locals
        if name == "_shutdown":  # at exit, for each thread that is no daemon
            known = vars(threading)["_active"]
            return next((each for each in among if each in known and not known[each].daemon), None)
        if name in ("join", "result") and given.get("timeout") is None:
            return next((each for each in among if _is_behind(given["self"], each, tops)), None)
    return None


def _is_behind(awaited: Any, ident: int, tops: Mapping[int, FrameType]) -> bool:
    """Whether this is that Thread, or works for that Future."""
    pools = (f for f in outwards(tops.get(ident)) if module_of(f) == "concurrent.futures.thread")
    futures = (getattr(frame.f_locals.get("work_item"), "future", None) for frame in pools)
    return getattr(awaited, "ident", None) == ident or any(each is awaited for each in futures)


def new_group(top: FrameType | None) -> tuple[str, tuple[int, ...]] | None:
    for frame in takewhile(lambda each: module_of(each) == communicators.C10D, outwards(top)):
        if frame.f_code.co_name == "_new_process_group_helper":
            given = frame.f_locals
            return str(given["group_name"]), tuple(given["global_ranks_in_group"])
    return None


def _syncs_device(top: FrameType) -> bool:
    is_torchs = module_of(top) in ("torch.cuda", "torch.accelerator")
    return is_torchs and top.f_code.co_name == "synchronize"


def _entrance(top: FrameType | None) -> Entrance | None:
    for frame in outwards(top):
        if frame.f_code.co_name == INIT and module_of(frame) == communicators.C10D:
            seat, size, place = rendezvous.of_call(frame.f_locals)
            return Entrance(seat, size, place.words) if size > 0 else None
    return None


@lru_cache(maxsize=1024)
def callee(code: CodeType, offset: int) -> str | None:
    """The name of what is being called. None for an operator, such as the test of a tensor."""
    import dis

    *before, last = (each for each in dis.get_instructions(code) if each.offset <= offset)
    if "CALL" not in last.opname:
        return None

    def start(instruction: Any) -> object:
        """A call and its callee start at one place. Python 3.10 does not say where."""
        place = getattr(instruction, "positions", None)
        return place and (place.lineno, place.col_offset)

    names = (each for each in reversed(before) if each.opname in _CALLEES)
    return next((str(each.argval) for each in names if start(each) == start(last)), "")
