"""A job in which rank 1 goes wrong: `faults.py crash`, `hang` or `deadlock`."""

import sys
import time

import torch
import torch.distributed as dist

dist.init_process_group("gloo")
try:
    for step in range(1, 100):
        if dist.get_rank() == 1 and step == 42:
            if sys.argv[1] == "crash":
                raise ValueError("the loss is nan")
            if sys.argv[1] == "deadlock":
                dist.broadcast(torch.ones(1), src=0)
            time.sleep(600)
        dist.all_reduce(torch.ones(1))
finally:
    dist.destroy_process_group()
