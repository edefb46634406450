"""Keeps our imports from bringing the next garbage collections forward."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


@contextmanager
def paused() -> Iterator[None]:
    """For a process that has no other thread yet.

    Python counts new objects to decide when to search all of them. Ours are no garbage, and were
    enough to add one search to a rank's `import torch`, which cost more than the imports did.
    """
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
