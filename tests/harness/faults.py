"""The faults that a job must meet. test_faults.py checks the outcomes; a benchmark times them."""

import time
from collections.abc import Callable
from signal import SIGHUP, SIGINT, SIGKILL, SIGTERM
from typing import NamedTuple


def ctrl_c(job):
    job.signal_group(SIGINT)


def sigterm(job):
    job.signal(SIGTERM)


def sighup(job):
    job.signal_group(SIGHUP)


def sigterm_all(job):
    job.send(SIGTERM, job.processes())


def sigterm_ranks_first(job):
    job.send(SIGTERM, reversed(job.processes()))


def release(job):
    job.release()


def kill_launcher(job):
    job.signal(SIGKILL)


def kill_group(job):
    job.signal_group(SIGKILL)


def kill_pythons(job):
    job.send(SIGKILL, job.pythons())


class Fault(NamedTuple):
    workload: str
    inject: Callable
    goal: float  # seconds from the fault to the last process gone
    status: int
    cleaned: tuple[int, ...] | None = (0, 1)  # the ranks whose `finally` completes
    nccl: bool = False

    @property
    def name(self):
        return (
            f"{'nccl' if self.nccl else 'cpu'}-{self.workload.split('.')[1]}-{self.inject.__name__}"
        )

    def apply(self, job):
        """Inject it once the ranks are in place. Return when that was."""
        job.wait_for("ready")
        # A rank says "ready" just before it blocks. An earlier fault is survived too, but is
        # not the one that the row names.
        time.sleep(0.5)
        began = time.monotonic()
        self.inject(job)
        return began


_SIGNALS = [(ctrl_c, 130), (sigterm, 143), (sighup, 129)]
FAULTS = [
    *(
        Fault(w, how, 3, status)
        for w in ("ddp.trains", "ddp.deadlocks")
        for how, status in _SIGNALS
    ),
    *(
        Fault(workload, how, 3, status, nccl=True)
        for workload in ("ddp.stuck", "ddp.stuck_in_three")
        for how, status in _SIGNALS
    ),
    Fault("ddp.unmatched", ctrl_c, 6, 130, nccl=True),
    Fault("ddp.unmatched_and_raises", release, 6, 1, nccl=True),
    Fault("ddp.slow_step", ctrl_c, 6, 130, nccl=True),
    Fault("plain.blocked", sigterm, 7, 143, (0,)),
    Fault("plain.holds_gil", sigterm, 7, 143, (0,)),
    Fault("ddp.saves_behind_stuck_collective", ctrl_c, 3, 130, nccl=True),
    Fault("ddp.saves_on_sigterm", sigterm, 8, 143),
    Fault("ddp.saves_on_sigterm", sigterm_all, 8, 143),
    Fault("ddp.raises", release, 8, 1),
    Fault("ddp.segfaults", release, 8, 139, (0,)),
    Fault("ddp.raises", release, 8, 1, nccl=True),
    Fault("ddp.segfaults", release, 8, 139, (0,), nccl=True),
    Fault("ddp.trains_with_children", kill_launcher, 7, 137),
    Fault("ddp.trains_with_children", kill_group, 7, 137),
    Fault("ddp.trains_with_children", kill_pythons, 7, 137, None),
    Fault("ddp.stuck", kill_launcher, 7, 137, nccl=True),
    Fault("ddp.raises_with_children", release, 34, 1),
    Fault("plain.leaves_a_daemon", release, 34, 0, ()),
]
