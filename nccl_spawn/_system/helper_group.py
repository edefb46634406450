"""Takes a helper, such as a pool's worker, out of the process group that a stop signals.

It runs in the helper, which may be a new Python, so it imports little.
"""

import _signal  # type: ignore[import-not-found]
import os
import sys
from contextlib import suppress
from types import FrameType
from typing import Any

from .signals import NUDGE

_MARK = "nccl_spawn helper"  # an empty file in memory, by which the supervisor knows one


def leave(home: int) -> None:
    """`home` is the group that it would have been in."""
    set_handler, setsid = _signal.signal, os.setsid

    def set_and_return(signum: int, handler: Any) -> Any:
        """A process that sets its own handler is asking for the signal."""
        previous = set_handler(signum, handler)
        if signum == _signal.SIGTERM and callable(handler) and handler is not ignore:
            return_to(home)
        return previous

    def return_and_setsid() -> None:
        return_to(home)  # a group's leader may not
        setsid()

    def take_ctrl_c_if_wanted(signum: int, frame: FrameType | None) -> None:
        handler = _signal.getsignal(_signal.SIGINT)
        if handler is not inherited or _catches_ctrl_c(frame):
            _signal.raise_signal(_signal.SIGINT)

    inherited = _signal.getsignal(_signal.SIGINT)
    with suppress(AttributeError, OSError):
        os.setpgid(0, 0)
        _signal.signal, os.setsid = set_and_return, return_and_setsid
        os.memfd_create(_MARK)
        set_handler(NUDGE, take_ctrl_c_if_wanted)


def _catches_ctrl_c(frame: FrameType | None) -> bool:
    """Whether its own task names the exception. Above `_bootstrap` are a forked parent's frames."""
    while frame and frame.f_code.co_name != "_bootstrap":
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        is_own = package != "torch" and package not in sys.stdlib_module_names
        if is_own and "KeyboardInterrupt" in frame.f_code.co_names:
            return True
        frame = frame.f_back
    return False


def return_to(home: int) -> None:
    with suppress(OSError):  # it may have left the session
        os.setpgid(0, home)


def ignore(signum: int, frame: object) -> None:
    """Not SIG_IGN, which the programs that it starts would inherit."""


def is_helper(pid: int) -> bool:
    with suppress(OSError):
        return bool(memory_files(pid, _MARK))
    return False


def memory_files(pid: int, name: str) -> list[str]:
    paths = (f"/proc/{pid}/fd/{fd}" for fd in os.listdir(f"/proc/{pid}/fd"))
    return [path for path in paths if is_memory_file(path, name)]


def is_memory_file(path: str, name: str) -> bool:
    with suppress(OSError):
        return os.readlink(path).startswith(f"/memfd:{name}")
    return False
