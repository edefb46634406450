"""Makes destroy followed by init safe for `env://` and `tcp://`.

Plain torch closes the store and then reuses its keys, so a quick rank reaches the old store or
reads an old address. Here the store stays for the life of its host, and each generation of the
group has its own key prefix. The first has none, so peers that we did not launch can join it.
"""

from __future__ import annotations

import errno
import os
import socket
from collections.abc import Callable
from functools import wraps
from typing import TYPE_CHECKING, Any

from ..._system.pristine import time
from ..._system.store_main import serve
from .. import current
from ..current import CurrentRank
from ..groups import sockets
from .store_clients import is_hosted

if TYPE_CHECKING:
    from datetime import timedelta

_AGENT_STORE = "TORCHELASTIC_USE_AGENT_STORE"
_servers: dict[int, Any] = {}


def install(module: Any) -> None:
    original = getattr(module, "_create_c10d_store", None)
    if original is None or hasattr(original, "__wrapped__"):
        return

    @wraps(original)
    def create(
        hostname: str, port: int, rank: int, world_size: int, timeout: timedelta, *args: Any
    ) -> Any:
        def plain() -> Any:
            return original(hostname, port, rank, world_size, timeout, *args)

        me = current.rank
        if me is None or world_size < 1 or not 0 < port < 65536:
            return plain()
        me.pending.on_recovery()
        if me.origin == "attached":  # its store is its launcher's, and may outlive it
            sockets.store_ports.add(port)
            if rank != 0:
                _await_listener(hostname, port, timeout.total_seconds())
            return plain()
        store = _connect(me, plain, hostname, port, rank, timeout)
        return _next_generation(store, rank, world_size)

    module._create_c10d_store = create


def _connect(
    me: CurrentRank, plain: Callable[[], Any], host: str, port: int, rank: int, timeout: timedelta
) -> Any:
    from torch.distributed import TCPStore

    known = port in sockets.store_ports
    sockets.store_ports.add(port)
    agent_port = me.spec.environment.get("MASTER_PORT")
    if me.spec.environment.get(_AGENT_STORE) == os.environ.get(_AGENT_STORE) == "True":
        if str(port) == agent_port:
            return plain()
        os.environ[_AGENT_STORE] = "False"  # the script chose a port on which no agent listens
        try:
            return _connect(me, plain, host, port, rank, timeout)
        finally:
            os.environ[_AGENT_STORE] = "True"
    if rank != 0 or os.environ.get(_AGENT_STORE) == "True" or is_hosted(port, as_host=True):
        _await_listener(host, port, timeout.total_seconds())
        return plain()
    if port not in _servers:
        if known and _is_listening(host, port):  # an earlier generation's rank 0 still hosts it
            return TCPStore(host, port, None, False, timeout)
        if port == me.spec.loopback_port and host in ("127.0.0.1", "localhost"):
            _servers[port] = serve(_listen(port), host, timeout)
    store = plain()
    _servers.setdefault(port, store)
    me.hosts_store = True
    return store


def _listen(port: int) -> socket.socket:
    try:
        return socket.create_server(("127.0.0.1", port), backlog=socket.SOMAXCONN)
    except OSError as error:
        if error.errno == errno.EADDRINUSE:
            likely = "another rank has also called init_process_group with rank=0"
            current.warn(f"the port that we chose for this job is taken. Most likely {likely}")
        raise


def _is_listening(host: str, port: int) -> bool:
    try:
        socket.create_connection((host, port), timeout=1).close()
    except OSError:
        return False
    return True


def _await_listener(host: str, port: int, seconds: float) -> None:
    """torch's own retries back off by seconds, and no signal interrupts them."""
    start = time.monotonic()
    while not _is_listening(host, port) and (waited := time.monotonic() - start) < seconds:
        time.sleep(min(0.5, 0.001 + waited / 20))


def _next_generation(store: Any, rank: int, world_size: int) -> Any:
    from torch.distributed import PrefixStore

    # Counted in the store, per seat: a process that sat out a round cannot count for itself.
    seat = f"nccl_spawn/seat/{world_size}/{rank}"
    generation = store.add(seat, 1)
    if store.add("nccl_spawn/arrivals", 1) == 1:  # compare_set can crash torch 2.1
        store.set("nccl_spawn/first", str(world_size))
    if generation == 1 and int(store.get("nccl_spawn/first")) == world_size:
        return store
    fresh = PrefixStore(f"nccl_spawn/{world_size}/{generation}", store)
    if fresh.add("arrived", 1) == world_size:
        fresh.set("complete", "")
    try:
        fresh.wait(["complete"])
    except RuntimeError:  # timed out: give the seat back, so that a retry meets the late rank
        fresh.add("arrived", -1)
        store.add(seat, -1)
        raise
    return fresh
