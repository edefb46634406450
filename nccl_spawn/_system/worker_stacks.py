"""Lets a rank's worker show its stacks: to a byte on a pipe, or to a signal if it holds the GIL.

It runs in the worker, which may be a new Python, so it imports little.
"""

import faulthandler
import os
from contextlib import suppress
from posix import read  # `os.read` may be gevent's

from .descriptors import move_up
from .signals import DUMP
from .threads import unlisted

FILE = "nccl_spawn stacks "  # in memory. Its name ends with the pipe's descriptor


def offer() -> None:
    with suppress(AttributeError, OSError, RuntimeError):
        ends = os.pipe()
        try:
            pipe = move_up(os.open(f"/proc/self/fd/{ends[0]}", os.O_RDWR))
        finally:
            for each in ends:
                os.close(each)
        file = move_up(os.memfd_create(f"{FILE}{os.getpid()} {pipe}"))
        faulthandler.register(DUMP, file)
        unlisted(lambda: _answer(pipe, file))


def _answer(pipe: int, file: int) -> None:
    with suppress(OSError, ValueError):  # the worker may close them
        while read(pipe, 64):
            faulthandler.dump_traceback(file)
