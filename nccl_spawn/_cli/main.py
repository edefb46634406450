"""The command line's entry point."""

import gc
import os
import signal
import sys
from typing import NoReturn

from .._system import collector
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
    status = _run(sys.argv[1:])
    if "torch" in sys.modules:  # a store's destructor can wait for a node that is gone
        os._exit(status)
    sys.exit(status)


def _run(argv: list[str]) -> int:
    with collector.paused():
        from .._policy.events import Signalled
        from .._report.console import Console
        from .._supervisor.loop import Loop
        from .._system.signals import PASSED, SHOW, STOPS
        from .._system.titles import command_line, set_title
        from . import flags
        from .launcher import Launcher
        from .plan import make_plan

        gc.freeze()
    console, loop = Console(), Loop()
    console.host = os.uname().nodename * (os.environ.get("SLURM_STEP_NUM_NODES", "1") != "1")
    loop.open()
    signal.set_wakeup_fd(loop.wake_fd, warn_on_full_buffer=False)  # whichever thread takes it
    for signum in (*STOPS, *PASSED, SHOW):
        if signal.getsignal(signum) != signal.SIG_IGN:
            signal.signal(signum, lambda signum, frame: loop.post(Signalled(signum)))
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOPS)
    try:
        plan = make_plan(*flags.parse(argv), console.say)
        set_title("supervisor", command_line())
        return Launcher(plan, loop, console).run()
    except UsageError as error:
        console.say(f"error: {error}", alarm=True)
        console.flush()
        return 2
