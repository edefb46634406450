"""Keeps what test modules did as they were imported from reaching each rank in the wrong way."""

import atexit
import os
import sys
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any


@contextmanager
def watching() -> Iterator[Callable[[], None]]:
    """Around the collection in the fork server. Gives what each new rank must call."""
    theirs: list[Any] = []
    register = atexit.register

    def noting(handler: Any, /, *args: Any, **keywords: Any) -> Any:
        caller = sys._getframe(1).f_globals
        if "@pytest_ar" in caller:  # pytest has rewritten it: a test module or a conftest.py
            theirs.append(handler)
        return register(handler, *args, **keywords)

    def in_new_rank() -> None:
        # These clean up for all tests, as by removing a folder, so the server runs them.
        for handler in theirs:
            atexit.unregister(handler)
        for finalizer in list(weakref.finalize._registry):  # type: ignore[attr-defined]
            finalizer.atexit = False

    with ExitStack() as patched:
        patched.callback(setattr, atexit, "register", register)
        vars(atexit)["register"] = noting
        # Else is_available(), as in a skipif, starts CUDA's driver.
        if (check := "PYTORCH_NVML_BASED_CUDA_CHECK") not in os.environ:
            os.environ[check] = "1"
            patched.callback(os.environ.pop, check, None)
        yield in_new_rank
