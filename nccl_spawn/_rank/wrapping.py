"""For a rank that a stop finds waiting for the processes that do its work."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from types import FrameType

from .._protocol.messages import Awaits
from .._system.process import Process


def let_children_stop(signum: int, send: Callable[[object], bool], is_script: bool) -> None:
    """Call before raising. Only torchrun, not start_processes, would have signalled a Popen."""
    awaited, at_risk = set(), []
    frame: FrameType | None = sys._getframe()
    while frame:
        module, function = frame.f_globals.get("__name__"), frame.f_code.co_name
        if (module, function) == ("torch.multiprocessing.spawn", "join"):
            awaited |= {child.pid for child in frame.f_locals["self"].processes}
        elif module == "subprocess" and is_script and function in ("wait", "communicate"):
            awaited.add(frame.f_locals["self"].pid)
        elif module == "subprocess" and is_script and function in ("run", "call"):
            at_risk.append(frame.f_locals.get("process") or frame.f_locals.get("p"))
        frame = frame.f_back
    if awaited:
        send(Awaits(frozenset(awaited)))
    # run and call answer an exception with SIGKILL, which would cut the child's save short.
    for child in filter(None, at_risk):
        with suppress(OSError):
            in_our_group = child.returncode is None and os.getpgid(child.pid) == os.getpid()
            if in_our_group and Process.of(child.pid).catches(signum):
                os.waitid(os.P_PID, child.pid, os.WEXITED | os.WNOWAIT)
