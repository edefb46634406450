"""Waits for a condition, with a deadline."""

import time

import psutil

# These only bound a failing run. The second is under the default grace, so a rank that is freed
# only by the final kill fails its test.
STARTUP = 180
STOPPING = 24
# For a job that takes all of its grace.
SHORT_GRACE = {"NCCL_SPAWN_SHUTDOWN_TIMEOUT": "8"}


def until(condition, what, seconds=STARTUP):
    began, used = time.monotonic(), time.thread_time()
    while not (value := condition()):
        if (waited := time.monotonic() - began) > seconds:
            raise TimeoutError(f"waited {seconds} s for {what() if callable(what) else what}")
        # Many tests wait at once, and must leave the CPUs to their jobs.
        cost, used = time.thread_time() - used, time.thread_time()
        time.sleep(max(min(0.005 + waited / 100, 0.05), min(10 * cost, 0.2)))
    return value


def is_alive(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
