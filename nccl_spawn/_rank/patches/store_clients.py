"""Has the launcher host the job's store for a client that finds none, as torchft would."""

import sys
from functools import wraps
from typing import Any

from ..._protocol import door
from ..._protocol.messages import AsksForStore

_PARAMETERS = ("host_name", "port", "world_size", "is_master")


def install(c10d: Any) -> None:
    kind = sys.modules["torch.distributed"].TCPStore
    if hasattr(original := kind.__init__, "__wrapped__"):
        return

    @wraps(original)
    def connect(store: Any, /, *args: Any, **kwargs: Any) -> None:
        given = dict(zip(_PARAMETERS, args, strict=False)) | kwargs
        as_host = bool(given.get("is_master"))
        is_ours = "master_listen_fd" not in given and is_hosted(given.get("port"), as_host)
        if is_ours and as_host and len(args) > 3:
            args = *args[:3], False, *args[4:]
        elif is_ours and as_host:
            kwargs["is_master"] = False
        original(store, *args, **kwargs)

    kind.__init__ = connect


def is_hosted(port: object, as_host: bool) -> bool:
    """By the launcher. If not, one that asks `as_host` is to host it."""
    address = door.Address.inherited()
    if not (address and port and port == address.store_port):
        return False
    return bool(door.ask(address, AsksForStore(as_host))[0])
