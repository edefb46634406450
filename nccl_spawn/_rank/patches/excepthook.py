"""Leaves a script's traceback to the supervisor, which prints each once, the cause last.

Hooks that the script adds are still called. Only their copy of the plain traceback is muted.
"""

import os
import sys
from contextlib import ExitStack, suppress
from typing import Any

from .. import current
from ..current import CurrentRank


def install(rank: CurrentRank) -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: Any) -> None:
        if error is not rank.reported:
            previous(kind, error, frames)

    if previous is sys.__excepthook__:  # libraries add their hooks only over the default
        sys.__excepthook__ = hook
    sys.excepthook = hook


def call(rank: CurrentRank, error: BaseException) -> None:
    """Call the hooks for an error that the supervisor will print."""
    import traceback

    original: Any = traceback.print_exception

    def print_exception(*args: Any, **kwargs: Any) -> None:
        with ExitStack() as undo:
            if any(each is error for each in (*args, *kwargs.values())):
                _mute_stderr(undo)
            original(*args, **kwargs)

    rank.reported, traceback.print_exception = error, print_exception
    try:
        sys.excepthook(type(error), error, error.__traceback__)
    finally:
        rank.reported, traceback.print_exception = None, original


def _mute_stderr(undo: ExitStack) -> None:
    """Beneath `sys.stderr`, so that a library that records it, as wandb does, still has a copy."""
    current.flush_streams()
    with suppress(OSError), open(os.devnull, "wb") as nowhere:
        undo.callback(os.close, kept := os.dup(2))
        undo.callback(os.dup2, kept, 2)
        undo.callback(current.flush_streams)
        os.dup2(nowhere.fileno(), 2)
