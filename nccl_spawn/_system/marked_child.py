"""Starts a process that carries a marker from its first instruction."""

import os
import subprocess
from collections.abc import Callable, Mapping, Sequence

from .tree import Marker


def start_marked(
    argv: Sequence[str],
    environment: Mapping[str, str],
    marker: Marker,
    streams: Sequence[int | None],
    fds: Sequence[int],
    before_exec: Callable[[], None],
) -> "subprocess.Popen[bytes]":
    """It leads a session of its own."""
    parent = os.getpid()

    def prepare() -> None:
        marker.apply()
        if os.getppid() != parent:  # the guardian may have swept before we were marked
            os._exit(1)
        before_exec()

    return subprocess.Popen(
        argv,
        env=environment,
        stdin=streams[0],
        stdout=streams[1],
        stderr=streams[2],
        pass_fds=fds,
        start_new_session=True,
        preexec_fn=prepare,
    )
