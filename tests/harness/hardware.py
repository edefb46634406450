"""The machine's GPUs, as NVML shows them. That makes no CUDA context."""

import os
from contextlib import contextmanager

REAL = {"JOB_BACKEND": "nccl"}
# Ranks that share one GPU reach each other over sockets.
SIMULATED = {
    **REAL,
    "NCCL_SIM_DEVICES": "1",
    "NCCL_SIM_REMOTE_ERROR": "1",
    "NCCL_SIM_ABORT_FEEDS_NEXT": "1",
}


@contextmanager
def devices():
    import pynvml

    pynvml.nvmlInit()
    try:
        yield (
            pynvml,
            list(map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))),
        )
    finally:
        pynvml.nvmlShutdown()


def problem():
    """Why the tests cannot run on this machine, if they cannot."""
    try:
        import pynvml
    except ImportError:
        return "needs one GPU and nvidia-ml-py"
    try:
        with devices() as (_, found):
            if not found:
                return "needs one GPU"
            visible = os.environ.get("CUDA_VISIBLE_DEVICES", "")
            if "MIG-" in visible or all(_is_partitioned(pynvml, each) for each in found):
                return "needs a whole GPU: this one is in MIG mode, which NCCL does not support"
    except pynvml.NVMLError as error:
        return f"needs one GPU: {error}"
    return None


def _is_partitioned(nvml, device):
    try:
        return nvml.nvmlDeviceGetMigMode(device)[0] == nvml.NVML_DEVICE_MIG_ENABLE
    except nvml.NVMLError:  # it has no such mode
        return False


def used_memory():
    """In all GPUs. None if NVML gives no figure."""
    with devices() as (nvml, found):
        try:
            return sum(nvml.nvmlDeviceGetMemoryInfo(each).used for each in found)
        except nvml.NVMLError:
            return None
