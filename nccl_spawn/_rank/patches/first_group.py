"""Has a process that we did not launch ask to be a rank, as it calls init_process_group."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from importlib import import_module
from typing import Any

from ..._protocol.door import Address
from ..._protocol.messages import CURRENT_TEST, Knock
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
    from urllib.parse import parse_qsl, urlparse

    store, url = given.get("store"), urlparse(given.get("init_method") or "env://")
    found = {name: os.environ.get(name.upper(), -1) for name in ("rank", "world_size")}
    found |= dict(parse_qsl(url.query))
    found |= {name: given[name] for name in found if given.get(name, -1) != -1}
    seat, size = int(found["rank"]), int(found["world_size"])
    if given.get("backend") == "fake" or not 0 <= seat < size:
        return Knock(child, 0, 0, "")
    if store is not None:
        return Knock(child, seat, size, _name_of(store))
    if url.scheme != "env":
        return Knock(child, seat, size, str(url.port or url.path))
    is_given = at_first == {"MASTER_PORT": os.environ.get("MASTER_PORT"), "WORLD_SIZE": str(size)}
    return Knock(child, seat, size, os.environ.get("MASTER_PORT") or "env", is_given)


def _name_of(store: Any) -> str:
    """Ranks that share a store of no name most likely share their parent too."""
    while inner := getattr(store, "underlying_store", None):
        store = inner
    return str(getattr(store, "port", None) or getattr(store, "path", None) or f"of {os.getppid()}")
