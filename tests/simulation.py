"""Builds the simulated CUDA and NCCL of tests/nccl-sim for the running interpreter."""

import subprocess
import sys
import sysconfig
from pathlib import Path

from harness import TESTS


def is_available():
    return Path(sysconfig.get_path("platlib"), "nvidia/cu13/include/cuda.h").exists()


def build(folder):
    """Return the variables that load it."""
    subprocess.run([TESTS / "nccl-sim/build.sh", sys.prefix, folder], check=True)
    return {"LD_PRELOAD": f"{folder}/libnccl_sim.so"}
