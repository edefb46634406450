"""Keeps our imports from bringing the next garbage collections forward."""

import _thread
import gc
from collections.abc import Iterator
from contextlib import contextmanager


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
