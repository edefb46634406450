"""Calls a function as one frame of the main thread is left.

By a profile function and not a trace function: one that raises is removed, and by then
loop_watch.py has set its own.
"""

import sys
from collections.abc import Callable
from types import FrameType


def install(frame: FrameType, on_leaving: Callable[[FrameType], None]) -> None:
    def watch(now: FrameType, event: str, argument: object) -> None:
        if now is frame and event == "return":
            sys.setprofile(None)
            on_leaving(now)

    sys.setprofile(watch)
