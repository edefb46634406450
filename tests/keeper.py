"""Runs a command, and stays until everything that it started has ended.

As a subreaper it inherits every orphan. So its descendants are exactly the job, and its exit shows
that nothing is left, in a way that owes nothing to the launcher's own bookkeeping.

    keeper.py FOLDER TERMINAL COMMAND...
"""

import ctypes
import fcntl
import os
import signal
import sys
import termios
import time


def record(name, text):
    with open(f"{folder}/{name}.new", "w") as file:
        file.write(text)
    os.rename(f"{folder}/{name}.new", f"{folder}/{name}")


folder, terminal, *command = sys.argv[1:]
assert ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # PR_SET_CHILD_SUBREAPER
launcher = os.fork()
if launcher == 0:
    os.setsid()
    if terminal == "1":
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
    for signum in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGPIPE):
        signal.signal(signum, signal.SIG_DFL)
    record("pid", str(os.getpid()))
    os.execvp(command[0], command)
os.closerange(0, 3)
while True:
    try:
        pid, status = os.wait()
    except ChildProcessError:
        break
    if pid == launcher:
        record("status", f"{os.waitstatus_to_exitcode(status)} {time.monotonic()}")
record("empty", str(time.monotonic()))
