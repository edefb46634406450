"""Workloads that save a model which is spread over the ranks, in their clean-up."""

import os
import signal
import sys

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import Shard, distribute_tensor

import ddp
from events import emit, idle

HOW = os.environ.get("JOB_HOW", "")


def write(rank, weight):
    state = {"w": weight.detach()}
    if "async" in HOW:
        dcp.async_save(state, checkpoint_id="checkpoint").result()
    elif "dcp" in HOW:
        dcp.save(state, checkpoint_id="checkpoint")
    elif "gathered" in HOW:
        whole = state["w"].full_tensor()
        rank or torch.save(whole, "checkpoint")
    elif "each" in HOW or rank == 0:
        torch.save(state, f"checkpoint{rank}")
    emit("saved")


def meets_the_signal(rank):
    """Each update adds 1. Unless they are level, rank 1 has yet to make its third."""
    ddp.init()
    weight = torch.zeros(2)
    if "replicated" not in HOW:
        weight = distribute_tensor(weight, init_device_mesh("cpu", (2,)), [Shard(0)])
    weight = torch.nn.Parameter(weight)
    weight.grad = -torch.ones_like(weight)
    optimizer = torch.optim.SGD([weight], lr=1)
    for _ in range(3 if rank == 0 or "level" in HOW else 2):
        optimizer.step()
    if "handler" in HOW:
        signal.signal(signal.SIGTERM, lambda *_: (write(rank, weight), sys.exit()))
    if "flag" in HOW:
        signal.signal(signal.SIGTERM, lambda *_: emit("flagged"))
    try:
        emit("ready")
        if "blocked" in HOW and rank == 0:
            dist.barrier()
        ddp.events.wait_for("flagged", 2) if "flag" in HOW else idle()
    finally:
        "handler" in HOW or write(rank, weight)


class Writer(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        written = super().write_data(plan, planner)
        emit("written")
        if dist.get_rank() == 1 and HOW != "ends":
            idle() if HOW == "is killed" else os._exit(3)
        return written


def saves_over_the_old_folder(rank):
    ddp.init()
    dcp.save({f"w{rank}": torch.zeros(1)}, checkpoint_id="checkpoint")
    try:
        emit("ready")
        idle()
    finally:
        dcp.save({f"w{rank}": torch.ones(1)}, storage_writer=Writer("checkpoint"))
