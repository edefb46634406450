"""The process that hosts the ranks' store on one node. It takes no stop signal."""

import socket
import sys
from typing import Any

from .lifeline import leave_with
from .process import Process
from .threads import Flag


def serve(listener: socket.socket, host: str, timeout: object) -> Any:
    """Left to itself, a store listens on every interface. torch's own call shares this one."""
    import torch.distributed

    port = listener.getsockname()[1]
    options = {"multi_tenant": True, "master_listen_fd": listener.detach()}
    if torch.__version__.startswith(("2.4.", "2.5.", "2.6.", "2.7.")):  # libuv takes no socket
        options["use_libuv"] = False
    return torch.distributed.TCPStore(host, port, None, True, timeout, False, **options)


def main() -> None:
    from datetime import timedelta

    leave_with(Process(*map(int, sys.argv[1:])))
    __import__("torch.distributed")
    supervisor = socket.socket(fileno=0)
    supervisor.send(b"\0")
    [fd] = socket.recv_fds(supervisor, 1, 1)[1]
    _store = serve(socket.socket(fileno=fd), "127.0.0.1", timedelta(seconds=60))
    Flag().wait()
