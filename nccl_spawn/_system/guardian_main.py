"""The detached process that ends a job whose supervisor has died. Standard library only."""

import os
import sys
import time
from contextlib import suppress

from .lifeline import Lifeline
from .process import Process
from .scratch import remove_scratch
from .sweep import CLEANER_WAIT, KILL_WAIT, TERM_WAIT, is_worker, resume, sweep, wait_until_gone
from .tree import Marker, Tree

ORPHAN_GRACE = 3.0
LONGEST_SWEEP = ORPHAN_GRACE + TERM_WAIT + CLEANER_WAIT + 2 * KILL_WAIT
STARTED = b"\0"  # its errors go to the same socket, and never hold this
_TRIES = 60


def main() -> None:
    marker = Marker.guarded_by(sys.argv)
    assert marker is not None
    pid, born, session, watchdogs = map(int, sys.argv[2:6])
    # Nothing is ever written to us. So the socket is readable only if the supervisor has died, has
    # called exec, or leaves the sweep to us.
    lifeline = Lifeline(Process(pid, born), tether=0)
    with suppress(OSError):
        os.write(0, STARTED)
    while lifeline.wait():
        pass

    tree = Tree(marker, session)
    for _ in range(_TRIES):
        with suppress(OSError, MemoryError):  # the whole machine may be short of something
            _end_job(tree, bool(watchdogs))
            remove_scratch(marker)
            return
        time.sleep(1)


def _end_job(tree: Tree, watchdogs: bool) -> None:
    resume(tree.members())
    if watchdogs:  # they are stopping their ranks
        wait_until_gone(
            lambda: {p: now for p, now in tree.members().items() if is_worker(p)}, ORPHAN_GRACE
        )
    # Ranks below a wrapper need that time too, but the wrapper must not go on to its next line.
    sweep(tree, term_wait=TERM_WAIT if watchdogs else ORPHAN_GRACE + TERM_WAIT)
