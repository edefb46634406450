"""Blocks the signals that we handle during each fork, until the child is rid of our handlers.

A child that took one earlier would live on, since Python forgets what is pending after a fork. And
a rank's child would write it to the wake-up descriptor, which passes it off as the rank's own.
"""

import ctypes
import os
from functools import partial
from signal import SIG_BLOCK, SIG_SETMASK

from .pristine import thread
from .signals import SHOW, STOPS

_SignalSet = ctypes.c_char * 128


class _EarlierMask(thread._local):
    """As the argument of a C function, it is a set that each thread has for itself."""

    def __init__(self) -> None:
        self._as_parameter_ = _SignalSet()


def install() -> None:
    """Call after registering the hook that removes the handlers: a child's hooks run in order."""
    libc, ours, earlier = ctypes.CDLL(None), _SignalSet(), _EarlierMask()
    for signum in (*STOPS, SHOW):
        libc.sigaddset(ours, signum)
    # No Python in these hooks, nor `signal`'s own call. Either runs the pending handlers, whose
    # exception would be dropped, perhaps with the signals still blocked.
    block = partial(libc.pthread_sigmask, SIG_BLOCK, ours, earlier)
    restore = partial(libc.pthread_sigmask, SIG_SETMASK, earlier, None)
    os.register_at_fork(before=block, after_in_parent=restore, after_in_child=restore)
