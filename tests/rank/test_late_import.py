"""A rank that imports torch for itself, as a user's does, gets each patch through the import hook.

In the other tests of ranks torch is loaded already.
"""

from signal import SIGTERM

import pytest

from harness import STOPPING, checkpoints, told
from harness.faults import sigterm
from harness.marks import TORCH

pytestmark = pytest.mark.cold


def test_operations_are_noted_and_groups_can_be_cut(launch):
    job = launch("start", "hangs.different_operations", options={"hang_timeout": 200})
    assert job.end() == 1
    assert [each["operation"] for each in job.report["cause"]["waits"]] == [
        "all_reduce",
        "broadcast",
    ]
    assert job.ranks("finally") == [0, 1]


def test_the_store_outlives_a_destroy(launch):
    job = launch("cli", "ddp.reinitialises", env={"JOB_INIT": "env ours", "JOB_ROUNDS": 10})
    assert (job.end(), job.ranks("rounds")) == (0, [0, 1]), job


@pytest.mark.long
def test_an_error_is_reported_before_its_destroy(launch):
    job = launch("cli", "ddp.raises_and_lingers", 3)
    assert (job.end(), job.report["cause"]["rank"]) == (1, 2), job


@pytest.mark.skipif(TORCH < (2, 3), reason="needs async_save")
@pytest.mark.long
def test_the_stop_waits_for_a_save(launch):
    job = launch("cli", "saves.sync_save").wait_for("writing")
    sigterm(job)
    assert job.end(STOPPING) == 143
    assert checkpoints.saved_by(job) is not None


def test_a_signal_to_every_pid_spares_the_loaders_workers(launch):
    job = launch("cli", "loaders.plain", 1).wait_for("ready", 1)
    job.send(SIGTERM, job.pythons())
    assert (job.end(STOPPING), told(job)) == (143, ["saved 190"]), job
