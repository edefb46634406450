"""The detached process that ends a job whose supervisor has died. Standard library only."""

import os
import signal
import sys

from .process import Lifeline, Process
from .sweep import is_worker, sweep, wait_until_gone
from .tree import Marker, Tree

ORPHAN_GRACE = 3.0


def main() -> None:
    marker = Marker.guarded_by(sys.argv)
    assert marker is not None
    pid, born, session, watchdogs = map(int, sys.argv[2:])
    lifeline = Lifeline(Process(pid, born), 0)
    os.set_blocking(0, False)
    while lifeline.wait():
        try:
            os.read(0, 1)
            break  # nothing is ever written, so this is the end: the supervisor called exec
        except BlockingIOError:
            pass
        except OSError:
            break

    tree = Tree(marker, session)
    for process in tree.members():
        process.send(signal.SIGCONT)
    if watchdogs:  # they are stopping their ranks
        wait_until_gone(
            lambda: {p: now for p, now in tree.members().items() if is_worker(p)}, ORPHAN_GRACE
        )
    sweep(tree)
