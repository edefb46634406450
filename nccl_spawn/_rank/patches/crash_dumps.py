"""Has faulthandler write the stacks to the supervisor's file: at a crash, or when asked.

A script that enables faulthandler itself has the stack of a crash in its own output instead.
"""

import faulthandler
import signal

from ..._system.signals import DUMP

_is_ours = False


def install(fd: int, keep_others: bool) -> None:
    """`keep_others`: a script that has enabled faulthandler keeps its reports of a crash."""
    global _is_ours
    _is_ours = _is_ours or not (keep_others and faulthandler.is_enabled())
    if _is_ours:
        faulthandler.enable(fd)
    signal.signal(DUMP, signal.SIG_IGN)  # faulthandler restores this at exit; the default kills
    faulthandler.register(DUMP, fd)


def uninstall() -> None:
    """In a forked child, whose crash is not the rank's."""
    faulthandler.unregister(DUMP)
    if _is_ours:
        faulthandler.enable(2)
