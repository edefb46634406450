"""Raises our exception again if Python drops it, as inside `__del__` or a weakref callback."""

import sys

from .. import current
from . import loop_watch


def install() -> None:
    previous = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        rank = current.rank
        if rank is None or not rank.pending.is_ours(unraisable.exc_value):
            previous(unraisable)
        elif not rank.ended:  # else it has ended an exit handler, as it was meant to
            loop_watch.uninstall()
            rank.pending.on_swallowed(unraisable.exc_value)

    sys.unraisablehook = hook
