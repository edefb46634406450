"""Our own copies of the standard modules that libraries patch.

gevent, eventlet, freezegun and mocks replace functions of `time`, `select` and `_thread`, perhaps
before we are imported. A second instance of each module has the real ones, and nobody patches it.
"""

from types import ModuleType
from typing import TYPE_CHECKING

__all__ = ["copy", "select", "thread", "time"]


def copy(name: str) -> ModuleType:
    spec = __import__(name).__spec__
    assert spec is not None and spec.loader is not None
    module = spec.loader.create_module(spec) or ModuleType(name)
    module.__spec__ = spec
    spec.loader.exec_module(module)
    return module


if TYPE_CHECKING:
    import _thread as thread
    import select
    import time
else:
    select, thread, time = map(copy, ("select", "_thread", "time"))
