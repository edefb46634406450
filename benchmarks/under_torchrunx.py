"""Runs one of the tests' workloads under torchrunx."""

import sys

import torchrunx


def work(workload):
    import os

    import main

    main.work(int(os.environ["RANK"]), workload, {})


if __name__ == "__main__":
    launcher = torchrunx.Launcher(
        hostnames=["localhost"],
        workers_per_host=2,
        backend=None,
        copy_env_vars=("JOB_*", "NCCL*", "GLOO*", "LD_PRELOAD", "PYTHON*", "PATH", "RES_OPTIONS"),
        extra_env_vars={"OMP_NUM_THREADS": "1"},
    )
    launcher.run(work, sys.argv[1])
