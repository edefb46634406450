"""Leaves a script's traceback to the supervisor, which prints each once, the cause last.

Hooks that the script adds are still called.
"""

import sys
from typing import Any

from ..current import CurrentRank


def install(rank: CurrentRank) -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: Any) -> None:
        if id(error) != rank.reported:
            previous(kind, error, frames)

    sys.excepthook = hook
    rank.calls_excepthook = True
