"""The command line's entry point."""

import os
import signal
import sys
from typing import NoReturn

from .._system.errors import UsageError


def main() -> NoReturn:
    if sys.platform != "linux":
        sys.exit("nccl_spawn: the command line works only on Linux; use torchrun here")
    for fd in (0, 1, 2):  # if one is closed, a descriptor of ours would take its number
        try:
            os.fstat(fd)
        except OSError:
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    from .._system.signals import STOPS

    # Until our handlers are in place. As PID 1, a signal that has none would be lost.
    signal.pthread_sigmask(signal.SIG_BLOCK, STOPS)
    from .launcher import Launcher

    launcher = Launcher()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
    try:
        status = launcher.run(sys.argv[1:])
    except UsageError as error:
        launcher.console.say(f"error: {error}", alarm=True)
        status = 2
    launcher.flush(patient=status == 0)
    if "torch" in sys.modules:  # a store's destructor can wait for a node that is gone
        os._exit(status)
    sys.exit(status)
