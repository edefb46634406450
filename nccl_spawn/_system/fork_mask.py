"""Blocks the signals that we handle during each fork, until the child is rid of our handlers.

A child that took one earlier would live on, since Python forgets what is pending after a fork. And
a rank's child would write it to the wake-up descriptor, which passes it off as the rank's own.

A process that is started from within a fork's hooks can inherit the mask. A child that native code
forks, without those hooks, keeps our handlers, and its signal is taken for the rank's.
"""

import ctypes
import os
from collections import deque
from functools import partial
from operator import itemgetter, methodcaller
from signal import SIG_BLOCK, SIG_SETMASK

from .pristine import thread
from .signals import SHOW, STOPS

_SignalSet = ctypes.c_char * 128
_DEPTH = 16  # of forks from within another fork's hooks


class _Ring(deque[object]):
    """As the argument of a C function, it is the set that has been turned to the front."""

    _as_parameter_ = property(itemgetter(0))


class _EarlierMask(thread._local):
    """As the argument of a C function, it is the calling thread's own ring."""

    def __init__(self) -> None:
        self._as_parameter_ = ring = _Ring(_SignalSet() for _ in range(_DEPTH))
        self.rotate = ring.rotate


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
    # These enclose those, so that each fork has a set of its own.
    turn, back = (partial(methodcaller("rotate", step), earlier) for step in (1, -1))
    os.register_at_fork(before=turn, after_in_parent=back, after_in_child=back)
