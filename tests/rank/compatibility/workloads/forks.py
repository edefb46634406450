"""Signals that come during a fork. A native handler holds one side until the signal is sent."""

import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
from functools import partial
from signal import SIGHUP, SIGTERM, SIGUSR1

import events
from events import tell


def hold(side):
    """Have that side of the next fork wait, before Python's hooks. Return what lets it go on."""
    libc, (readable, writable) = ctypes.CDLL(None), os.pipe()
    os.dup2(readable, 0)
    handlers = [libc.getchar if each == side else None for each in ("before", "parent", "child")]
    assert libc["__register_atfork"](*handlers, None) == 0
    return partial(os.write, writable, b"x")


def signals_its_new_child(rank):
    release = hold("child")
    child = multiprocessing.get_context("fork").Process(target=events.wait, args=(bool, 10))
    child.start()
    os.kill(child.pid, int(os.environ["JOB_SIGNAL"]))
    release()
    child.join()
    tell(child.exitcode)


def is_signalled_while_it_forks(rank):
    release = hold("parent")
    signal.signal(SIGTERM, lambda signum, frame: {}["from the handler"])
    try:
        if os.fork() == 0:
            os.kill(os.getppid(), SIGTERM)
            release()
            os._exit(0)
        os.wait()
    except KeyError as error:
        tell(error)


def blocked():
    return sorted(map(int, signal.pthread_sigmask(signal.SIG_BLOCK, ())))


def forks_with_two_masks():
    def fork(name, signum):
        signal.pthread_sigmask(signal.SIG_SETMASK, [signum])
        if (pid := os.fork()) == 0:
            tell(f"{name}'s child {blocked()}")
            os._exit(0)
        os.waitpid(pid, 0)
        tell(f"{name} {blocked()}")

    other = threading.Thread(target=fork, args=("thread", SIGUSR1))
    other.start()
    fork("main", SIGHUP)
    other.join()


def looks_at_its_masks(rank):
    code = "import forks; forks.tell(f'program {forks.blocked()}')"
    subprocess.run([sys.executable, "-c", code], preexec_fn=os.getpid, check=True)
    forks_with_two_masks()
