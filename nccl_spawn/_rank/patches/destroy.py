"""Routes destroy_process_group through teardown.py.

torch's own would wait for the GPU where no abort can free it, and after an abort block for a
minute.
"""

import sys
from collections.abc import Callable
from functools import partial
from typing import Any

from ..groups import communicators, teardown
from ..reroute import reroute


def install(c10d: Any) -> None:
    function = c10d.destroy_process_group
    if not isinstance(function, partial) and not reroute(function, _destroy):
        for module in (c10d, sys.modules["torch.distributed"]):
            vars(module)["destroy_process_group"] = partial(_destroy, function)


def _destroy(original: Callable[..., None], group: Any = None, *args: Any, **kwargs: Any) -> None:
    whole = group is None or group is communicators.default_group()
    teardown.destroy(None if whole else group, lambda: original(group, *args, **kwargs))
