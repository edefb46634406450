"""Runs a command, and stays until everything that it started has ended.

As a subreaper it inherits every orphan. So its descendants are exactly the job, and its exit shows
that nothing is left, in a way that owes nothing to the launcher's own bookkeeping. gVisor may have
no subreapers. There the tests are process 1 of a sandbox, and all else in it is the job.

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


def is_running(name):
    try:
        with open(f"/proc/{int(name)}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except (OSError, ValueError, IndexError):
        return False


folder, terminal, *command = sys.argv[1:]
alone = "JOB_ALONE_IN_SANDBOX" in os.environ
assert alone or ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # PR_SET_CHILD_SUBREAPER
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
while alone and any(map(is_running, set(os.listdir("/proc")) - {"1", str(os.getpid())})):
    time.sleep(0.02)
record("empty", str(time.monotonic()))
