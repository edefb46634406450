"""The distributed checkpoints that other threads are writing, as async_save's does."""

import sys
from types import FrameType
from typing import Any

from ..._protocol.frames import module_of, outwards
from ..._system.pristine import thread, time
from ..current import CurrentRank
from ..waits import other_threads

_CHECKPOINT = "torch.distributed.checkpoint."


def _frames(rank: CurrentRank | None) -> list[FrameType]:
    tops = other_threads.tops(rank.main_thread if rank else None)
    tops.pop(thread.get_ident(), None)
    stacks = (frame for top in tops.values() for frame in outwards(top))
    return [frame for frame in stacks if module_of(frame).startswith(_CHECKPOINT)]


def are_under_way(rank: CurrentRank) -> bool:
    return bool(_frames(rank))


def wait(rank: CurrentRank, failing: bool) -> None:
    """After a failure or a stop, let them end before their group or their process does."""
    is_cut_short = failing or rank.stopping or rank.pending.has_stopped
    deadline = time.monotonic() + rank.spec.shutdown_timeout
    while is_cut_short and time.monotonic() < deadline and are_under_way(rank):
        rank.awaits_saves = True
        time.sleep(0.02)
    rank.awaits_saves = False


def read_the_gpu(rank: CurrentRank | None) -> bool:
    """Whether one has tensors that are not all copied yet."""
    return any(_is_on_gpu(frame.f_locals.get("state_dict")) for frame in _frames(rank))


def _is_on_gpu(state: Any, depth: int = 6) -> bool:
    if depth and isinstance(state, dict | list | tuple):
        parts = list(state.values() if isinstance(state, dict) else state)
        return any(_is_on_gpu(part, depth - 1) for part in parts)
    return isinstance(state, sys.modules["torch"].Tensor) and state.is_cuda
