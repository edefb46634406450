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


def record(folder, name, text):
    with open(f"{folder}/{name}.new", "w") as file:
        file.write(text)
    os.rename(f"{folder}/{name}.new", f"{folder}/{name}")


def is_running(name):
    try:
        with open(f"/proc/{int(name)}/stat") as file:
            return file.read().rpartition(")")[2].split()[0] != "Z"
    except (OSError, ValueError, IndexError):
        return False


def keep(folder, has_terminal, start):
    """`start` forks the launcher, in which it calls its two arguments, and returns the pid."""
    network = os.environ.get("JOB_NETWORK")  # the name of a namespace
    alone = "JOB_ALONE_IN_SANDBOX" in os.environ
    assert alone or ctypes.CDLL(None).prctl(36, 1, 0, 0, 0) == 0  # PR_SET_CHILD_SUBREAPER

    def prepare():
        os.setsid()
        if network:
            with open(f"/run/netns/{network}") as namespace:
                assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
        if has_terminal:
            fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        for signum in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP, signal.SIGPIPE):
            signal.signal(signum, signal.SIG_DFL)

    launcher = start(prepare, lambda: record(folder, "pid", str(os.getpid())))
    os.closerange(0, 3)
    while True:
        try:
            pid, status = os.wait()
        except ChildProcessError:
            break
        if pid == launcher:
            record(folder, "status", f"{os.waitstatus_to_exitcode(status)} {time.monotonic()}")
    while alone and any(map(is_running, set(os.listdir("/proc")) - {"1", str(os.getpid())})):
        time.sleep(0.02)
    record(folder, "empty", str(time.monotonic()))


def execute(prepare, announce):
    if (pid := os.fork()) == 0:
        prepare()
        announce()
        os.execvp(sys.argv[3], sys.argv[3:])
    return pid


if __name__ == "__main__":
    keep(sys.argv[1], sys.argv[2] == "1", execute)
