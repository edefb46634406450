"""Which signal means what."""

import signal
import threading
from collections.abc import Callable

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSED = (signal.SIGUSR1, signal.SIGUSR2)
# Asks for the ranks' stacks. It is ignored by default, so a wrong pid does no harm.
SHOW = signal.SIGURG
# Sent with SIGTERM, to end DataLoader workers, which we shield from SIGTERM alone.
END_LOADER = signal.SIGWINCH
# From a watchdog to its own main thread.
NUDGE = signal.SIGRTMAX - 1
# Makes faulthandler write the stacks of a rank whose GIL is held.
DUMP = signal.SIGRTMAX - 2


def name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"<Unknown signal {signum}>"


def background(role: str, work: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread that takes no signals, so that they wake the main thread."""

    def run() -> None:
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        work()

    thread = threading.Thread(target=run, name=f"nccl_spawn {role}", daemon=True)
    thread.start()
    return thread
