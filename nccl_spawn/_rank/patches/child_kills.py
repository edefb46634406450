"""Keeps a clean-up that torch's launchers would never have run from cutting a child's save short.

From our SystemExit on, each other process gets one signal to stop, and no SIGKILL: in its place
SIGTERM, if it has a handler for that or is a helper. It has the grace, and then the sweep ends it.
"""

import os
import signal
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ..._system.helper_group import is_helper
from ..._system.process import Process
from ..._system.signals import STOPS
from .. import current

_kill, _killpg = os.kill, os.killpg
_signalled: set[int] = set()  # pids, and groups as negative numbers


def install() -> None:
    if os.kill is _kill:
        vars(os).update(kill=partial(_send, _kill, 1), killpg=partial(_send, _killpg, -1))


def _send(original: Callable[[int, int], None], sign: int, number: int, signum: int, /) -> None:
    rank, target = current.rank, sign * number
    is_guarded = rank and not rank.connection.orphaned and target != os.getpid()
    if not (rank and is_guarded and (signum == signal.SIGKILL or signum in STOPS)):
        return original(number, signum)
    group = -target or os.getpgrp()
    with suppress(OSError):
        group = os.getpgid(target) if target > 0 else group
    has_had_one = rank.spec.signals_groups and group == os.getpgrp()
    if has_had_one or not _signalled.isdisjoint((target, -group)):
        return original(number, 0)  # which still raises if there is no such process
    if signum == signal.SIGKILL and not _takes_sigterm(abs(target)):
        return original(number, 0)  # subprocess.run kills its child at any exception
    _signalled.add(target)
    return original(number, signal.SIGTERM if signum == signal.SIGKILL else signum)


def _takes_sigterm(pid: int) -> bool:
    return is_helper(pid) or Process.of(pid).catches(signal.SIGTERM)
