"""Adjusts what multiprocessing sets up in a rank of start() or run().

So a killed rank's semaphores can be removed, input() works, and no exit handler runs twice.
"""

import atexit
import multiprocessing
import sys


def drop_parents_exit_handlers() -> None:
    """After a fork. multiprocessing would run none, but exit_path.py runs them all."""
    atexit._clear()


def install(semaphore_prefix: str, stdin: bool) -> None:
    # Lets the supervisor tell the job's semaphores from the caller's, and remove them.
    multiprocessing.current_process()._config["semprefix"] = semaphore_prefix  # type: ignore[attr-defined]
    if stdin:
        sys.stdin = open(0, closefd=False)  # noqa: SIM115
