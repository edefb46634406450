"""Keeps the workers of a data loader alive when a scheduler signals every pid.

A rank may need more batches before it can save, and a dead worker raises in it at any line. A
worker is whatever asks torch for a worker's signal handlers, so other loaders' are covered too.
"""

import signal
import threading
from collections.abc import Callable
from functools import partial, wraps
from importlib import import_module
from typing import Any

from ..._system import helper_group
from ..._system.signals import END_LOADER, PASSED, STOPS
from .. import current

MODULE = "torch.utils.data._utils.signal_handling"


def install(module: Any) -> None:
    from multiprocessing.popen_fork import Popen
    from multiprocessing.process import BaseProcess

    original_start, original_terminate = BaseProcess.start, Popen.terminate
    if not _replace_handlers(module):
        return

    @wraps(original_start)
    def start(self: Any) -> None:
        """A forked worker inherits our change. Any other must bring it along."""
        target: Any = getattr(self, "_target", None)
        if current.rank and str(getattr(target, "__name__", "")).endswith("worker_loop"):
            self._target = partial(_run_worker, target)
        original_start(self)

    def terminate(self: Any) -> None:
        original_terminate(self)
        self._send_signal(END_LOADER)

    BaseProcess.start = start  # type: ignore[method-assign]
    Popen.terminate = terminate  # type: ignore[method-assign]


def _run_worker(loop: Callable[..., None], *args: object, **kwargs: object) -> None:
    _replace_handlers(import_module(MODULE))
    loop(*args, **kwargs)


def _replace_handlers(module: Any) -> bool:
    original = module._set_worker_signal_handlers
    if hasattr(original, "__wrapped__"):
        return False

    @wraps(original)
    def set_handlers() -> None:
        if current.rank:  # the worker is a thread, and torch's handler would end the rank unsaved
            return
        original()
        if threading.current_thread() is threading.main_thread():
            _shield()

    module._set_worker_signal_handlers = set_handlers
    return True


def _shield() -> None:
    import ctypes

    # torch's SIGTERM handler ends the worker even inside native code, with the exit code that
    # its parent expects. Move it to the signal that only a deliberate terminate() adds.
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)
    if sigaction(signal.SIGTERM, None, action) == 0 and sigaction(END_LOADER, action, None) == 0:
        for signum in (*STOPS, *PASSED):
            signal.signal(signum, helper_group.ignore)
            signal.siginterrupt(signum, False)
