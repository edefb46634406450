"""Spares the children that a save may need from a stop's signal, by how they are started."""

import os
import sys
from functools import wraps
from typing import Any

from ..._protocol.pickled_calls import Deferred, by_name
from ..._system import helper_group
from ..._system.interpreter import PACKAGE_ROOT
from ..._system.pristine import thread

_WORKERS = ("concurrent.futures.process", "multiprocessing.managers")  # and no daemons
_SERVERS = ("from multiprocessing.forkserver ", "from multiprocessing.resource_tracker ")
FIND_US = f"import sys; sys.path.append({PACKAGE_ROOT!r})"
_starting: dict[int, bool] = {}  # by thread: whether its new process is a helper


def install_for_start(module: Any) -> None:
    original = module.BaseProcess.start
    if getattr(module, "_spares_helpers", False):
        return

    @wraps(original)
    def start(self: Any) -> None:
        target = getattr(self, "_target", None)
        me = thread.get_ident()
        _starting[me] = self.daemon or getattr(target, "__module__", "") in _WORKERS
        try:
            original(self)
        finally:
            _starting.pop(me, None)

    module.BaseProcess.start, module._spares_helpers = start, True
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    is_helper = _starting.get(thread.get_ident())
    _starting.clear()
    if is_helper:
        helper_group.leave(os.getpgrp())


def install_for_spawn(module: Any) -> None:
    """A new Python unpickles this before it imports the script again, which takes seconds."""
    original = module.get_preparation_data
    if hasattr(original, "__wrapped__"):
        return

    @wraps(original)
    def get_data(name: str) -> dict[str, Any]:
        data: dict[str, Any] = original(name)
        is_helper = _starting.get(thread.get_ident())
        # What the fork server makes begins in that server's group.
        if is_helper or (is_helper is not None and "multiprocessing.forkserver" in sys.modules):
            move = by_name(f"_system.helper_group.{'leave' if is_helper else 'return_to'}")
            data["nccl_spawn"] = Deferred(exec, FIND_US, {}), Deferred(move, os.getpgrp())
        return data

    module.get_preparation_data = get_data


def install_for_servers(module: Any) -> None:
    original = module.spawnv_passfds
    if hasattr(original, "__wrapped__"):
        return

    @wraps(original)
    def spawn(path: Any, args: Any, *more: Any) -> Any:
        leave = f"{FIND_US}; from nccl_spawn._system.helper_group import leave; sys.path.pop()"
        leave += f"; leave({os.getpgrp()}); "
        words = [leave + each if str(each).startswith(_SERVERS) else each for each in args]
        return original(path, words, *more)

    module.spawnv_passfds = spawn
