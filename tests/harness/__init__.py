"""Starts jobs and watches them from outside. The soaks and the benchmarks use this too."""

from .commands import (
    CLI,
    ENTRIES,
    JOBS,
    MAIN,
    ROOT,
    TESTS,
    TORCHRUN,
    WRAPPED,
    command,
    free_port,
    meeting,
    workload_file,
)
from .job import SANDBOXED, Job, told
from .waiting import SHORT_GRACE, STARTUP, STOPPING, is_alive, until
