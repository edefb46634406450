"""Has a process that we did not launch ask to be a rank, as it calls init_process_group."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from ..._protocol.door import Address
from ..._protocol.messages import CURRENT_TEST, Knock
from .. import rendezvous
from ..reroute import reroute, unwrapped

Variables = Mapping[str, str | None]


def install(c10d: Any, at_first: Variables) -> None:
    """`at_first`: some of those with which the process was started."""
    reroute(unwrapped(c10d, "init_process_group"), partial(_init, at_first))


def _init(at_first: Variables, original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    given = dict(zip(original.__code__.co_varnames, args, strict=False)) | kwargs
    knock = None
    with suppress(TypeError, ValueError):  # odd arguments are for torch to refuse
        knock = (address := Address.inherited()) and _knock(address.child, given, at_first)
    if knock and address and not original.__globals__["is_initialized"]():
        # By name: that module installs this one in the processes that a rank forks.
        import_module("nccl_spawn._rank.attached").ask(
            address, knock._replace(test=os.environ.get(CURRENT_TEST, ""))
        )
    return original(*args, **kwargs)


def _knock(child: int, given: dict[str, Any], at_first: Variables) -> Knock:
    seat, size, place = rendezvous.of_call(given)
    if given.get("backend") == "fake" or not 0 <= seat < size:
        return Knock(child, 0, 0, "")
    is_given = at_first == {"MASTER_PORT": os.environ.get("MASTER_PORT"), "WORLD_SIZE": str(size)}
    return Knock(child, seat, size, place.name, is_given and place.is_by_variables)
