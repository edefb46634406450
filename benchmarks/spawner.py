"""A usual script for start_processes: spawner.py ours|torch NPROCS ARGUMENT_BYTES PORT"""

import sys

import torch
import torch.distributed as dist


def work(rank, nprocs, port, payload):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=rank, world_size=nprocs)
    dist.all_reduce(torch.ones(1))
    dist.destroy_process_group()


if __name__ == "__main__":
    nprocs, size, port = map(int, sys.argv[2:])
    if sys.argv[1] == "ours":
        from nccl_spawn import start
    else:
        from torch.multiprocessing import start_processes as start
    start(work, (nprocs, port, bytes(size)), nprocs)
