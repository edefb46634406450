"""Keeps what test modules did as they were imported from reaching each rank in the wrong way."""

import atexit
import os
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any
from unittest import mock

from . import random_seeds


@contextmanager
def watching() -> Iterator[Callable[[], None]]:
    """Around the collection in the warm process. Gives what each new rank must call."""
    import torch

    theirs: list[Any] = []
    register, first_seed = atexit.register, torch.initial_seed()

    def noting(handler: Any, /, *args: Any, **keywords: Any) -> Any:
        caller = sys._getframe(1).f_globals
        if "@pytest_ar" in caller:  # pytest has rewritten it: a test module or a conftest.py
            theirs.append(handler)
        return register(handler, *args, **keywords)

    def in_new_rank() -> None:
        # These clean up for all tests, as by removing a folder, so the warm process runs them.
        for handler in theirs:
            atexit.unregister(handler)
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False
        random_seeds.renew()
        for restore, state in seeded:
            restore(state)

    with ExitStack() as patched:
        patched.enter_context(mock.patch.object(atexit, "register", noting))
        # Else is_available(), as in a skipif, starts CUDA's driver.
        if (check := "PYTORCH_NVML_BASED_CUDA_CHECK") not in os.environ:
            os.environ[check] = "1"
            patched.callback(os.environ.pop, check, None)
        generators: list[Any] = [(random, random.getstate, random.setstate)]
        if numpy := sys.modules.get("numpy"):
            generators += [(numpy.random, numpy.random.get_state, numpy.random.set_state)]
        seeds = [
            patched.enter_context(mock.patch.object(each, "seed", wraps=each.seed))
            for each, _, _ in generators
        ]
        yield in_new_rank
    pairs = zip(seeds, generators, strict=True)
    seeded = [(restore, state()) for seed, (_, state, restore) in pairs if seed.called]
    if torch.initial_seed() != first_seed:
        seeded.append((torch.set_rng_state, torch.get_rng_state()))
