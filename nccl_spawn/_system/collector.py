"""Keeps our own work from setting off garbage collections."""

import _thread
import gc
from collections.abc import Iterator
from contextlib import contextmanager

_ROOM = 20_011  # new objects; more than our threads ever hold at once
_raised: int | None = None  # the threshold, while it is ours


@contextmanager
def paused() -> Iterator[None]:
    """It does nothing beside other threads, which might fork or switch the collector meanwhile.

    Python counts new objects to decide when to search all of them. Ours are no garbage, and were
    enough to add one search after `import torch`, which cost more than the imports did.
    """
    pauses = gc.isenabled() and not _thread._count()
    if pauses:
        gc.disable()
    try:
        yield
    finally:
        if pauses:
            gc.enable()


def delay(is_wanted: bool) -> None:
    """Leave the next collection to a thread of the script's. A threshold that it sets stays.

    A collection runs on the thread that makes one object too many. If that frees a tensor, it
    needs the allocator's lock, which a main thread that is stuck in CUDA may hold. Our lasting
    objects can still tip the count just before that is known. The rank is then killed, as by torch.
    """
    global _raised
    if not is_wanted and _raised is None:
        return
    now = gc.get_threshold()[0]
    if is_wanted and now not in (0, _raised) and now < 2**30:
        gc.set_threshold(_raised := now + _ROOM)
    elif not is_wanted:
        if now == _raised:
            gc.set_threshold(now - _ROOM)
        _raised = None
