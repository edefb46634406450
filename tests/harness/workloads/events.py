"""How a workload tells the test, outside, what has happened."""

import ctypes
import json
import os
import signal
import time
from contextlib import contextmanager

LIFE = 240  # no workload lives longer, whatever becomes of the test
rank = int(os.environ.get("RANK", -1))


def emit(name, **facts):
    event = {"name": name, "rank": rank, "pid": os.getpid(), "at": time.monotonic(), **facts}
    fd = os.open(os.environ["JOB_EVENTS"], os.O_WRONLY | os.O_APPEND | os.O_CREAT)
    os.write(fd, json.dumps(event).encode() + b"\n")
    os.close(fd)


def tell(what):
    emit("told", what=str(what))


def wait(condition, seconds=LIFE):
    began = time.monotonic()
    while not (met := condition()) and (waited := time.monotonic() - began) < seconds:
        time.sleep(min(0.005 + waited / 20, 0.05))  # many jobs wait at once
    return met


def gate():
    """Wait until the test calls release()."""
    wait(lambda: os.path.exists(os.environ["JOB_EVENTS"] + ".gate"))


def read(name):
    with open(os.environ["JOB_EVENTS"]) as file:
        return [
            json.loads(line) for line in file.read().split("\n")[:-1] if f'"name": "{name}"' in line
        ]


def wait_for(name, count=1):
    wait(lambda: len(read(name)) >= count)


def idle():
    # In short sleeps: Python misses a signal that lands just before a long one begins.
    wait(lambda: False)


@contextmanager
def clean_up():
    """A `finally` that is long enough for a stray exception to cut it."""
    try:
        yield
    except BaseException as error:
        emit("caught", kind=type(error).__name__)
        raise
    finally:
        for _ in range(15):
            time.sleep(0.01)
        emit("finally")


def block_in_native_code(hold_gil=False):
    """Lock a mutex twice. No signal interrupts that."""
    signal.alarm(LIFE)
    lock = (ctypes.PyDLL if hold_gil else ctypes.CDLL)(None).pthread_mutex_lock
    mutex = ctypes.create_string_buffer(128)
    lock(mutex)
    emit("ready")
    lock(mutex)


def hang_at_exit():
    """Add a native destructor that never returns."""
    libc = ctypes.CDLL(None)
    libc["__cxa_atexit"](libc.sleep, ctypes.c_void_p(LIFE), None)
