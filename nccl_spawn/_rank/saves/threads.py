"""The checkpoints that other threads are writing, as async_save's does."""

from types import FrameType
from typing import Any
from weakref import WeakSet

from ..._protocol.frames import module_of, outwards
from ..._system.pristine import thread, time
from ..current import CurrentRank
from ..waits import other_threads
from . import in_progress

_CHECKPOINT = "torch.distributed.checkpoint."
handed_over: "WeakSet[Any]" = WeakSet()  # async_save's futures, whose threads may not have begun


def _frames(rank: CurrentRank) -> set[FrameType]:
    tops = other_threads.tops(rank.main_thread)
    tops.pop(thread.get_ident(), None)
    stacks = (frame for top in tops.values() for frame in outwards(top))
    return {frame for frame in stacks if _is_distributed(frame) or in_progress.is_writer(frame)}


def _is_distributed(frame: FrameType) -> bool:
    return module_of(frame).startswith(_CHECKPOINT)


def are_saving(rank: CurrentRank) -> bool:
    return bool(_frames(rank))


def wait_for_saves(rank: CurrentRank, failing: bool) -> None:
    """After a failure or a stop, let them end before their group or their process does.

    Not a file that is begun later, since a daemon thread may write one after another for good.
    """
    if not (failing or rank.stopping or rank.pending.has_stopped):
        return
    deadline, first = time.monotonic() + rank.spec.shutdown_timeout, _frames(rank)
    while time.monotonic() < deadline:
        is_due = not all(each.done() for each in list(handed_over))
        if not (is_due or any(frame in first or _is_distributed(frame) for frame in _frames(rank))):
            break
        rank.awaits_saves = True
        time.sleep(0.02)
    rank.awaits_saves = False
