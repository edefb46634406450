"""For a rank that a stop finds waiting for the processes that do its work."""

import os
import sys
from contextlib import suppress
from signal import SIGTERM
from types import FrameType

from .._system.process import Process


def let_children_stop(signum: int, are_signalled: bool) -> None:
    """Call before raising. `are_signalled`: the supervisor signals those with a handler."""
    frame: FrameType | None = sys._getframe()
    while frame:
        call = frame.f_globals.get("__name__"), frame.f_code.co_name
        if call == ("torch.multiprocessing.spawn", "join"):
            for child in frame.f_locals["self"].processes:
                process = Process.of(child.pid)
                if child.exitcode is None and not (are_signalled and process.catches(SIGTERM)):
                    process.send(signum)
        elif call in (("subprocess", "run"), ("subprocess", "call")) and are_signalled:
            # These two answer an exception with SIGKILL, which would cut the child's save short.
            child = frame.f_locals.get("process") or frame.f_locals.get("p")
            with suppress(OSError):
                ours = child and child.returncode is None and os.getpgid(child.pid) == os.getpid()
                if child and ours and Process.of(child.pid).catches(signum):
                    os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
        frame = frame.f_back
