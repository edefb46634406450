"""Workloads that need no torch."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import nccl_spawn

import events
from events import LIFE, clean_up, emit, gate, idle


def returns(rank):
    pass


def waits(rank):
    with clean_up():
        emit("ready")
        gate()


def sleeps(rank):
    emit("ready")
    time.sleep(LIFE)


def start_children():
    subprocess.Popen(["sleep", str(LIFE)])
    subprocess.run(["env", "-i", "setsid", "-f", "sleep", str(LIFE)], check=True)
    if os.fork() == 0:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        idle()
        os._exit(0)


def has_children(rank):
    start_children()
    waits(rank)


def leaves_a_daemon(rank):
    emit("ready")
    gate()
    subprocess.run(["env", "-i", "setsid", "-f", "sleep", "100"], check=True)


def blocked(rank):
    with clean_up():
        events.block_in_native_code() if rank == 1 else waits_bare()


def holds_gil(rank):
    with clean_up():
        events.block_in_native_code(hold_gil=True) if rank == 1 else waits_bare()


def waits_bare():
    emit("ready")
    idle()


def _fails(rank, fail):
    with clean_up():
        emit("ready")
        gate()
        fail() if rank == 1 else idle()


def boom():
    raise ValueError("boom")


def segfault():
    ctypes.string_at(1)


def raises(rank):
    _fails(rank, boom)


def exits(rank):
    _fails(rank, lambda: sys.exit(7))


def segfaults(rank):
    _fails(rank, segfault)


def aborts(rank):
    _fails(rank, os.abort)


def counts_signals(rank):
    for signum in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(signum, lambda signum, frame: emit("signal", signum=signum))
    emit("ready")
    gate()


def slow_clean_up(rank):
    try:
        waits_bare()
    finally:
        emit("cleaning")
        gate()
        emit("finally")


def chains_handlers(rank):
    previous = signal.getsignal(signal.SIGTERM)

    def handler(signum, frame):
        if callable(previous):
            previous(signum, frame)
        emit("handled")

    signal.signal(signal.SIGTERM, handler)
    emit("ready")
    events.wait_for("handled", 2)
    emit("saved")


def steps(rank):
    step = 0
    while not nccl_spawn.should_stop() and step < 100 * LIFE:
        step += 1
        if step == 1:
            emit("ready")
        time.sleep(0.001 * (rank + 1))
    emit("left", step=step)


def works_after_returning(rank):
    def later(name):
        time.sleep(0.2)
        emit(name)

    threading.Thread(target=later, args=("thread",)).start()
    atexit.register(later, "atexit")


def hangs_at_exit(rank):
    events.hang_at_exit()


def prints_before_its_save(rank):
    while not nccl_spawn.should_stop():
        print("step", flush=True)
        emit("ready")
        time.sleep(0.001)
    print("saving", flush=True)
    print("saving", file=sys.stderr, flush=True)
    emit("saved")
