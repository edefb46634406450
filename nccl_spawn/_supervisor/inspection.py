"""Reads the stacks that faulthandler writes in a rank: at a crash, or when we ask."""

import os
import re
import signal

from .._protocol.messages import Frame
from .._system.process import Process
from .._system.signals import DUMP

_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')
_FATAL = {  # by the first word of faulthandler's name for it
    "Segmentation": signal.SIGSEGV,
    "Aborted": signal.SIGABRT,
    "Bus": signal.SIGBUS,
    "Illegal": signal.SIGILL,
    "Floating": signal.SIGFPE,
}


class DumpFile:
    def __init__(self, fd: int) -> None:
        self.fd = fd
        self.main_thread: int | None = None
        self._asked_at: int | None = None

    def ask(self, process: Process) -> None:
        if self.fd >= 0:
            self._asked_at = os.fstat(self.fd).st_size
            # An interpreter that is exiting no longer catches it, and it would be fatal.
            if process.catches(DUMP, if_unlisted=False):
                process.send(DUMP)

    def answer(self) -> tuple[Frame, ...]:
        offset, self._asked_at = self._asked_at, None
        is_owed = offset is not None and self.fd >= 0
        return _parse(self._text(offset or 0), self.main_thread) if is_owed else ()

    def crash(self) -> tuple[Frame, ...]:
        _, fatal, dump = self._text(0).rpartition("Fatal Python error")
        return (_parse(dump, None) or _parse(dump, self.main_thread)) if fatal else ()

    def fatal_signal(self) -> int | None:
        found = re.findall(r"Fatal Python error: (\w+)", self._text(0))
        return _FATAL.get(found[-1]) if found else None

    def close(self) -> None:
        os.close(self.fd)
        self.fd = -1

    def _text(self, offset: int) -> str:
        return os.pread(self.fd, os.fstat(self.fd).st_size, offset).decode(errors="replace")


def frames_in(text: str) -> tuple[Frame, ...]:
    found = reversed(_FRAME.findall(text))
    return tuple(Frame(file, int(line), name) for file, line, name in found)


def _parse(text: str, thread: int | None) -> tuple[Frame, ...]:
    """One thread's frames. None: the thread that had the signal."""
    wanted = "Current thread" if thread is None else f"0x{thread:016x}"
    for block in reversed(text.split("\n\n")):
        if wanted in block:
            return frames_in(block[block.rindex(wanted) :])
    return ()
