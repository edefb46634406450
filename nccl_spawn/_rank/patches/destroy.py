"""Routes destroy_process_group through teardown.py, even where it was already imported by name.

Rebinding the name would miss those imports, so the function keeps its identity and gets new code.
"""

import sys
from types import FunctionType
from typing import Any

from ..groups import teardown

_HOOK = "_nccl_spawn_destroy"


def install(c10d: Any) -> None:
    function = c10d.destroy_process_group
    if hasattr(c10d, _HOOK):
        return
    original = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__

    def destroy(group: Any = None, *args: Any, **kwargs: Any) -> None:
        whole = group is None or group is c10d.GroupMember.WORLD
        teardown.destroy(None if whole else group, lambda: original(group, *args, **kwargs))

    setattr(c10d, _HOOK, destroy)
    if function.__closure__ is None and function.__globals__ is vars(c10d):
        function.__code__ = _destroy_process_group.__code__
    else:
        for module in (c10d, sys.modules["torch.distributed"]):
            vars(module)["destroy_process_group"] = destroy


def _destroy_process_group(*args: Any, **kwargs: Any) -> None:
    globals()["_nccl_spawn_destroy"](*args, **kwargs)  # runs with the globals of torch's module
