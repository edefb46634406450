"""Has faulthandler write the stacks to the supervisor's file: at a crash, or when asked."""

import faulthandler
import signal

from ..._system.signals import DUMP


def install(fd: int) -> None:
    faulthandler.enable(fd)
    signal.signal(DUMP, signal.SIG_IGN)  # faulthandler restores this at exit; the default kills
    faulthandler.register(DUMP, fd)


def uninstall() -> None:
    """In a forked child, whose crash is not the rank's."""
    faulthandler.unregister(DUMP)
    faulthandler.enable(2)
