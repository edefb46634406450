"""Our own copies of the built-in modules that libraries patch.

gevent, eventlet, freezegun and mocks replace functions of `time`, `select` and `_thread`, perhaps
before we are imported. A second instance of each module has the real ones, and nobody patches it.
"""

from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["select", "thread", "time"]


def _copy(name: str) -> ModuleType:
    spec = __import__(name).__spec__
    assert spec is not None and spec.loader is not None
    module = spec.loader.create_module(spec)
    assert module is not None
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import _thread as thread
    import select
    import time
else:
    select, thread, time = map(_copy, ("select", "_thread", "time"))
