"""Questions about the terminal."""

import os


def owns_terminal() -> bool:
    """Whether standard input is a terminal that a rank may read.

    Ranks are in sessions of their own, so nothing else would keep those of a background job from
    taking lines meant for the shell.
    """
    try:
        return os.tcgetpgrp(0) == os.getpgrp()
    except OSError:
        return os.isatty(0)  # not our controlling terminal, as inside another job's rank


def has_terminal() -> bool:
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
