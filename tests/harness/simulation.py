"""Builds the simulated CUDA and NCCL of nccl-sim/ for the running interpreter."""

import subprocess
import sys
import sysconfig
from pathlib import Path


def is_available():
    return Path(sysconfig.get_path("platlib"), "nvidia/cu13/include/cuda.h").exists()


def build(folder):
    """Return the variables that load it."""
    library = Path(folder, "libnccl_sim.so")
    if not library.exists():
        subprocess.run(
            [Path(__file__).parent / "nccl-sim/build.sh", sys.prefix, folder], check=True
        )
    return {"LD_PRELOAD": str(library)}
