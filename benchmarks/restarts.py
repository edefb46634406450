"""As a rank: one all_reduce, and in the first attempt the last rank then ends as it is told to."""

import os
import signal
import sys

import torch
import torch.distributed as dist

import events

dist.init_process_group("gloo")
dist.all_reduce(torch.ones(1))
if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
    events.emit("reduced")
    dist.barrier()
    os._exit(0)
dist.barrier()
if dist.get_rank() < dist.get_world_size() - 1:
    dist.all_reduce(torch.ones(1))  # as a peer in its next step
events.emit("fails")
if sys.argv[1] == "SIGKILL":
    signal.raise_signal(signal.SIGKILL)
raise ValueError("the loss is nan")
