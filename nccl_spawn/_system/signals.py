"""Which signal means what."""

import signal

STOPS = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
PASSED = (signal.SIGUSR1, signal.SIGUSR2)
# Asks for the ranks' stacks. It is ignored by default, so a wrong pid does no harm.
SHOW = signal.SIGURG
# Sent with SIGTERM, to end DataLoader workers, which we shield from SIGTERM alone.
END_LOADER = signal.SIGWINCH
# To a rank's main thread: from its watchdog, or from the supervisor before an abort.
# To a helper: there has been a Ctrl-C.
NUDGE = signal.SIGRTMAX - 1
# Makes faulthandler write the stacks of a rank or a worker whose GIL is held.
DUMP = signal.SIGRTMAX - 2


def name(signum: int) -> str:
    try:
        return signal.Signals(signum).name
    except ValueError:
        return f"<Unknown signal {signum}>"
