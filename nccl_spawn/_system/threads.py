"""Our own threads."""

import signal
import threading
from collections.abc import Callable


def background(role: str, work: Callable[[], object]) -> threading.Thread:
    """Start a daemon thread that takes no signals, so that they wake the main thread."""

    def run() -> None:
        faults = {signal.SIGSEGV, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGABRT}
        signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals() - faults)
        work()

    thread = threading.Thread(target=run, name=f"nccl_spawn {role}", daemon=True)
    thread.start()
    return thread
