"""What the main thread's frames say about its wait, beyond the operation."""

import os
import sys
from collections.abc import Iterator
from datetime import timedelta
from functools import lru_cache
from itertools import takewhile
from types import CodeType, FrameType

from ..._protocol import frames
from ..._protocol.frames import module_of, outwards
from ..._protocol.sightings import Sighting
from ..groups import communicators
from . import blocking, ledger

_QUESTIONS = {"exists", "isfile", "is_file", "isdir", "is_completed", "query", "poll", "check"}
_QUESTIONS |= {"empty", "is_set", "done", "ready", "is_alive", "qsize"}
_IDLING = {"sleep", "time", "monotonic", "perf_counter", "all", "any", "join", "Path", "len"}
_LOCKS = {"torch.utils.file_baton": "lock_file_path", "filelock": "lock_file"}
_STREAM_NAMES = {"stream", "set_stream", "Stream", "StreamContext"}
_DDP_AT_WORK = {
    "_sync_buffers": "DDP's broadcast of buffers",
    "_sync_module_states": "DDP's first broadcast of the weights",
    "_verify_param_shape_across_processes": "DDP's first check of the weights' shapes",
    "_pre_forward": "DDP's agreement on its buckets",
}


def timeout(top: FrameType | None, sighting: Sighting) -> float | None:
    """The shortest of those of its groups and of the call itself, in seconds."""
    keys, of_groups = {each.group for each in sighting.operations}, communicators.timeouts()
    found = [*map(of_groups.get, keys), *(f.f_locals.get("timeout") for f in _of_the_call(top))]
    given = (book.options for book in ledger.books() if book.key in keys)
    found += (getattr(each, "timeout", each) for each in given)
    seconds = (each.total_seconds() for each in found if isinstance(each, timedelta))
    return min((each for each in seconds if each > 0), default=None)


def _of_the_call(top: FrameType | None) -> Iterator[FrameType]:
    def is_torchs(frame: FrameType) -> bool:
        is_ours = frames.is_ours(frame.f_code.co_filename)
        return is_ours or module_of(frame).startswith("torch.distributed.")

    return takewhile(is_torchs, outwards(top))


def may_be_on_a_side_stream(top: FrameType | None) -> bool:
    """Only the thread itself can ask for its stream. So: whether its code could have chosen one."""
    stream = sys.modules["torch"].Stream
    return any(
        not _STREAM_NAMES.isdisjoint(frame.f_code.co_names)
        or any(issubclass(type(each), stream) for each in list(frame.f_locals.values()))
        for frame in outwards(top)
    )


def ddps_work(top: FrameType | None, is_nccl: bool, is_ddps: bool) -> str:
    """What a native collective is for, if it is DDP's."""
    names = [f.f_code.co_name for f in outwards(top) if module_of(f).startswith("torch.")]
    if known := next(filter(None, map(_DDP_AT_WORK.get, names)), None):
        return known
    if "backward" in names:
        return "DDP's gradient reduction" * is_ddps
    has_left_it = is_nccl or top is None  # for a read of the GPU, or with an error
    return "DDP's gradient reduction or broadcast of buffers" * (is_ddps and has_left_it)


def lock(top: FrameType | None) -> tuple[str, bool] | None:
    """As in Stack. The kernel's kind of lock ends with its process."""
    for frame in outwards(top):
        name = next((n for at, n in _LOCKS.items() if module_of(frame).startswith(at)), None)
        if name and (path := getattr(held := frame.f_locals.get("self"), name, None)):
            is_kernels = any(each.__name__.endswith("UnixFileLock") for each in type(held).__mro__)
            return os.path.abspath(str(path)), not is_kernels
    return None


def only_polls(top: FrameType | None) -> bool:
    """A guess, for words alone: its loop calls nothing but to ask whether it may go on."""
    own = (f for f in outwards(top) if not frames.is_standard(f.f_code.co_filename))
    frame = next(own, None)
    return frame is not None and _is_in_a_poll(frame.f_code, frame.f_lasti)


@lru_cache(maxsize=256)
def _is_in_a_poll(code: CodeType, offset: int) -> bool:
    if _QUESTIONS.isdisjoint(code.co_names):
        return False
    import dis

    steps = list(dis.get_instructions(code))
    back = (each for each in steps if "JUMP" in each.opname and each.argval <= each.offset)
    loops = [range(e.argval, e.offset + 1) for e in back if e.argval <= offset <= e.offset]
    loop = min(loops, key=len, default=range(0))
    called = {blocking.callee(code, each.offset) for each in steps if each.offset in loop} - {None}
    return bool(called & _QUESTIONS) and called <= _QUESTIONS | _IDLING
