"""--numa-binding: the CPUs of each rank, as the ranks' own torch would choose them for torchrun."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from .._protocol import settings
from .._system.errors import UsageError
from . import devices

_MODES = ("node", "socket", "exclusive", "core-complex")
# From torch 2.9. Its first parameter has had two names.
_CHOOSE = """
import importlib.util, inspect, json, sys, torch
if not torch.cuda.is_available():
    print(json.dumps("torch finds no GPU"))
elif not importlib.util.find_spec("torch.numa"):
    print(json.dumps("it needs torch 2.9"))
else:
    from torch.numa import binding
    choose = binding._get_logical_cpus_to_bind_to
    options = binding.NumaOptions(binding.AffinityMode(sys.argv[1]))
    index = next(iter(inspect.signature(choose).parameters))
    ranks = range(int(sys.argv[2]))
    print(json.dumps([sorted(choose(**{index: n}, numa_options=options)) for n in ranks]))
"""


def cpus(
    mode: str | None, nprocs: int, python: str, warn: Callable[[str], None]
) -> list[list[int]]:
    """By local rank. Empty if there is nothing to bind to."""
    if not mode:
        return []
    import json

    if mode not in _MODES:
        raise UsageError(f"--numa-binding takes {', '.join(_MODES)}, not {settings.shown(mode)}")
    purpose = "choose the CPUs for --numa-binding"
    chosen = json.loads(devices.ask_torch(python, purpose, _CHOOSE, mode, str(nprocs)))
    if isinstance(chosen, str):
        warn(f"--numa-binding has no effect: {chosen}")
        return []
    if [] in chosen:
        raise UsageError(f"cannot {purpose}: none near GPU {chosen.index([])} is allowed to us")
    return list(chosen)


@contextmanager
def bound_to(chosen: list[int]) -> Iterator[None]:
    """This thread, so that a rank which it starts is bound from its first instruction."""
    before = os.sched_getaffinity(0)
    os.sched_setaffinity(0, chosen)
    try:
        yield
    finally:
        os.sched_setaffinity(0, before)
