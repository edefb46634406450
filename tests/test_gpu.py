"""Two ranks that share one real GPU. The simulated tests run the same workloads."""

import pytest

from faults import Fault, ctrl_c, kill_launcher, release
from harness import ENTRIES, STOPPING, until

pytestmark = pytest.mark.gpu
SLACK = 64 * 2**20


@pytest.fixture
def gpu():
    """Return a GPU's UUID, and a function that reads its used memory with no CUDA context."""
    nvml = pytest.importorskip("pynvml", reason="needs one GPU and nvidia-ml-py")
    try:
        nvml.nvmlInit()
        device = nvml.nvmlDeviceGetHandleByIndex(0)
    except nvml.NVMLError as error:
        pytest.skip(f"needs one GPU: {error}")
    yield nvml.nvmlDeviceGetUUID(device), lambda: nvml.nvmlDeviceGetMemoryInfo(device).used
    nvml.nvmlShutdown()


@pytest.mark.parametrize("entry", ENTRIES)
@pytest.mark.parametrize(
    "fault",
    [
        Fault("ddp.stuck", ctrl_c, 4, 130, nccl=True),
        Fault("ddp.raises", release, 8, 1, nccl=True),
        Fault("ddp.stuck", kill_launcher, 7, 137, nccl=True),
    ],
    ids=lambda fault: fault.name,
)
def test_the_memory_comes_back(launch, gpu, entry, fault):
    uuid, used = gpu
    before = used()
    env = {"JOB_BACKEND": "nccl", "JOB_SHARE_GPU": "1", "CUDA_VISIBLE_DEVICES": uuid}
    job = launch(entry, fault.workload, env=env).wait_for("ready")
    assert used() > before + 2 * 2**30
    fault.apply(job)
    assert job.end(STOPPING) == fault.status, job
    assert job.ranks("finally") == [0, 1], job
    if fault.inject is kill_launcher:  # nobody is left to wait for the driver
        until(lambda: used() < before + SLACK, "the memory", STOPPING)
    else:
        assert used() < before + SLACK
        assert [(each["uuid"], each["state"]) for each in job.report["gpus"]] == [(uuid, "freed")]
