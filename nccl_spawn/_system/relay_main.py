"""Stands in for the ranks in the supervisor's process group, where the terminal's signals go.

It writes each signal's number to its standard input, a socket. On Ctrl-Z the supervisor is stopped,
so the relay pauses the job itself.
"""

import os
import signal
import sys
import time

from .lifeline import leave_with
from .process import Process
from .signals import PASSED, STOPS
from .sweep import is_worker, resume
from .tree import Marker, Tree

# They arrive blocked, so none is lost or fatal while the interpreter starts.
TAKEN = (*STOPS, *PASSED, signal.SIGTSTP)


def main() -> None:
    pid, born, *marker = map(int, sys.argv[1:])
    supervisor = Process(pid, born)
    tree = Tree(Marker(*marker), os.getsid(0))
    leave_with(supervisor)
    while True:
        signum = signal.sigwait(TAKEN)
        if signum == signal.SIGTSTP:
            _pause(supervisor, tree)
        else:
            os.write(0, bytes([signum]))


def _pause(supervisor: Process, tree: Tree) -> None:
    def stopped() -> bool:
        now = supervisor.stat()
        return now is not None and now.state == "T"

    deadline = time.monotonic() + 1
    while not stopped():
        if time.monotonic() > deadline:
            return  # the supervisor handles or ignores Ctrl-Z
        time.sleep(0.005)
    paused: set[Process] = set()
    # SIGTSTP would be discarded, as the ranks have no terminal.
    while stopped() and (running := set(filter(is_worker, tree.members())) - paused):
        for process in running:
            process.send(signal.SIGSTOP)
        paused |= running
    while stopped():
        time.sleep(0.05)
    resume(paused)
