"""Keeps DataLoader workers alive when a scheduler signals every pid.

A rank may need more batches before it can save, and a dead worker raises in it at any line.
"""

import signal
from collections.abc import Callable
from functools import partial, wraps
from typing import Any

from ..._system.signals import END_LOADER, PASSED, STOPS
from .. import current


def install(module: Any) -> None:
    from multiprocessing.popen_fork import Popen

    iterator = getattr(module, "_MultiProcessingDataLoaderIter", None)
    if iterator is None or hasattr(iterator.__init__, "__wrapped__"):
        return
    original_init, original_terminate = iterator.__init__, Popen.terminate

    @wraps(original_init)
    def init(self: Any, loader: Any, *args: Any, **kwargs: Any) -> None:
        users = loader.worker_init_fn
        if current.rank:
            loader.worker_init_fn = partial(_shield_worker, users)
        try:
            original_init(self, loader, *args, **kwargs)
        finally:
            loader.worker_init_fn = users

    def terminate(self: Any) -> None:
        original_terminate(self)
        self._send_signal(END_LOADER)

    iterator.__init__ = init
    Popen.terminate = terminate  # type: ignore[method-assign]


def _shield_worker(users: Callable[[int], None] | None, worker_id: int) -> None:
    import ctypes

    # torch's SIGTERM handler ends the worker even inside native code, with the exit code that
    # its parent expects. Move it to the signal that only a deliberate terminate() adds.
    sigaction, action = ctypes.CDLL(None).sigaction, ctypes.create_string_buffer(512)
    if sigaction(signal.SIGTERM, None, action) == 0 and sigaction(END_LOADER, action, None) == 0:
        for signum in (*STOPS, *PASSED):
            # Not SIG_IGN, which programs started by the dataset would inherit.
            signal.signal(signum, lambda signum, frame: None)
            signal.siginterrupt(signum, False)
    if users is not None:
        users(worker_id)
