"""Writes a rank's variables into /proc/PID/environ under --preload, where no exec has put them."""

import os
from collections.abc import Mapping
from contextlib import suppress

from ...._system.process import read, stat_fields
from ...orders import ROOM


def install(variables: Mapping[str, str]) -> None:
    """They go over a variable that the fork server was started with for this, and has unset."""
    room = os.fsencode("=".join(ROOM))
    at = read(os.getpid(), "environ").find(room)
    text = b"\0".join(os.fsencode(f"{name}={value}") for name, value in variables.items())
    start = int(stat_fields(os.getpid())[47])
    if at >= 0 and start and len(text) <= len(room):
        with suppress(OSError), open("/proc/self/mem", "r+b", buffering=0) as memory:
            os.pwrite(memory.fileno(), text.ljust(len(room), b"\0"), start + at)
