"""Guards the functions that write one file: no wrong values, and in a stop no torn file.

They wait for the GPU before they open a file, since torch.save would do so holding the GIL.
"""

import os
import sys
from collections.abc import Callable
from functools import partial
from types import CodeType
from typing import Any

from ..._protocol.writers import OF_FILES
from .. import current, reroute
from ..saves import mixed_steps, wrong_values
from ..waits import calls

_ENDINGS = {"save": ".npy", "savez": ".npz", "savez_compressed": ".npz"}  # which NumPy adds
_codes: list[CodeType] = []  # not a set, where those of one name would be equal


def install(module: Any) -> None:
    calls.files.update((__file__, reroute.__file__))
    for name, parameter in OF_FILES[module.__name__].items():
        function = reroute.unwrapped(module, name)
        ending = _ENDINGS.get(name, "") if module.__name__.startswith("numpy.") else ""
        if function and reroute.reroute(function, partial(_write, parameter, ending)):
            _codes.append(function.__code__)
    if "torch._C" in sys.modules:
        reroute.hide_from_dynamo([*_codes, _write.__code__])


def _write(
    parameter: str | None, ending: str, original: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    if (rank := current.rank) is None:
        return original(*args, **kwargs)
    names = original.__code__.co_varnames
    at = names.index(parameter) if parameter in names else len(args)
    target = args[at] if at < len(args) else kwargs.get(parameter or "")
    state = [each for each in (*args, *kwargs.values()) if each is not target]
    wrong_values.check(state, rank.marks.catch_up)
    mixed_steps.check(rank, state)
    path = os.fspath(target) if isinstance(target, str | os.PathLike) else None
    if not isinstance(path, str) or hasattr(target, "write"):
        return original(*args, **kwargs)
    if sys.is_finalizing() or not rank.is_in_a_stop():  # in a `__del__` at exit, imports fail
        return original(*args, **kwargs)
    if original.__module__.startswith("safetensors.") and os.path.islink(path):
        return original(*args, **kwargs)  # by its version it replaces the link, or writes through
    from ..saves.beside import beside

    with beside(path.removesuffix(ending) + ending, rank.spec.scratch_folder) as new:
        if at < len(args):
            return original(*args[:at], new, *args[at + 1 :], **kwargs)
        return original(*args, **{**kwargs, str(parameter): new})
