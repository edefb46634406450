"""Keeps the fork server of run(preload=) for later calls."""

import atexit
import os
import sys
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

from .._preload import traits
from .._protocol.messages import CURRENT_TEST
from .._system.errors import UsageError
from .warm import Warm


class _Kept:
    """The latest, and older ones while jobs still use them."""

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.latest: tuple[object, Warm] | None = None
        self.users: dict[Warm, int] = {}

    def close_unused(self) -> None:
        for warm, count in list(self.users.items()):
            if not count and not (self.latest and self.latest[1] is warm):
                del self.users[warm]
                warm.server.close()

    def close(self) -> None:
        self.latest = None
        self.close_unused()


_kept = _Kept()
atexit.register(_kept.close)
os.register_at_fork(after_in_child=_kept.__init__)  # type: ignore[misc]


def _is_current(warm: Warm) -> bool:
    return warm.server.is_alive and not warm.server.changed_file()


@contextmanager
def kept_warm(
    modules: Sequence[str], defaults: Mapping[str, str], timeout: float | None
) -> Iterator[Warm]:
    """The last call's, unless a new process would have imported something else, or otherwise."""
    environment = {**os.environ, **defaults}
    environment.pop(CURRENT_TEST, None)
    # Unless they are told, torch and NumPy size their pools of threads by the CPUs at the import.
    threads = environment.get("OMP_NUM_THREADS") or len(os.sched_getaffinity(0))
    key = tuple(modules), environment, sys.path[:], os.getcwd(), threads, traits.others()
    with _kept.lock:
        if not (_kept.latest and _kept.latest[0] == key and _is_current(_kept.latest[1])):
            _kept.close()
            try:
                _kept.latest = key, Warm(modules, environment).settle(timeout)
            except UsageError as error:
                raise UsageError(f"preload is refused: {error}") from None
        warm = _kept.latest[1]
        _kept.users[warm] = _kept.users.get(warm, 0) + 1
    try:
        yield warm
    finally:
        with _kept.lock:
            _kept.users[warm] -= 1
            _kept.close_unused()
