"""Workloads that save a model which is spread over the ranks, in their clean-up."""

import os
import signal
import sys
import threading
from contextlib import suppress

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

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


class OwnSGD(torch.optim.Optimizer):
    def __init__(self, weights, lr):
        super().__init__(weights, {"lr": lr})

    @torch.no_grad()
    def step(self):
        for weight in self.param_groups[0]["params"]:
            weight.sub_(weight.grad)


def meets_the_signal(rank):
    """Each update adds 1. Unless they are level, one rank has yet to make its third."""
    ddp.init()
    weight = torch.zeros(2)
    if "replicated" not in HOW:
        weight = distribute_tensor(weight, init_device_mesh("cpu", (2,)), [Shard(0)])
    weight = torch.nn.Parameter(weight)
    weight.grad = -torch.ones_like(weight)
    if rank == 0:
        with torch.no_grad():  # as when it alone loads a checkpoint
            weight.zero_()
    optimizer = (OwnSGD if "own" in HOW else torch.optim.SGD)([weight], lr=1)
    if "uneven" in HOW:  # as under Join, in an earlier epoch
        rank or optimizer.step()
    step = optimizer.step
    if "compiled" in HOW:
        step()
        step = torch.compile(step, backend="aot_eager", fullgraph="own" in HOW)
    if "graph" in HOW:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        step = graph.replay
    for number in range(3):
        if "uneven" in HOW:
            dist.barrier()
        if number < 2 or rank == ("uneven" in HOW) or "level" in HOW:
            step()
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


def goes_on_after_the_signal(rank):
    """It finds the ranks an update apart. They catch it, and start again from an older state."""
    ddp.init()
    weight = torch.nn.Parameter(torch.zeros(2))
    weight.grad = -torch.ones(2)
    optimizer = torch.optim.SGD([weight], lr=1)
    rank or optimizer.step()
    with suppress(KeyboardInterrupt):
        emit("ready")
        idle()
    weight.data.zero_()
    if "trains" in HOW:
        optimizer.step()
    write(rank, weight)


def gathers_beside_a_step(rank):
    """Rank 1 is in the step's all_gather, which rank 0 never makes."""

    def count():
        groups = dist.distributed_c10d._world.pg_map
        return sum(each._get_sequence_number_for_group() for each in groups)

    def ready_after(collectives):
        ddp.events.wait(lambda: count() >= collectives)
        emit("ready")

    def whole(shard):
        if "DTensor" in HOW:
            return shard.full_tensor()
        dist.all_gather(parts := [torch.empty(2), torch.empty(2)], shard)
        return torch.cat(parts)

    ddp.init()
    shards = [torch.full((2,), float(value)) for value in (1, 2, 3)]
    if "DTensor" in HOW:
        mesh = init_device_mesh("cpu", (2,))
        shards = [DTensor.from_local(each, mesh, [Shard(0)]) for each in shards]
    ddp.kept.append(torch.optim.SGD(list(map(torch.nn.Parameter, shards))))
    whole(shards[0])  # the first is slow
    try:
        if rank == 1 and "level" not in HOW:
            threading.Thread(target=ready_after, args=[count() + 1]).start()
            whole(shards[2])
        emit("ready")
        idle()
    finally:
        if "dcp" in HOW:
            dcp.save({"w": shards[0]}, checkpoint_id="checkpoint")
        gathered = [whole(each).tolist() for each in shards[:2]]
        rank or torch.save(torch.tensor(gathered), "checkpoint")
        emit("saved", values=gathered)


def saves_after_an_async_save(rank):
    """The signal finds rank 0's thread one collective ahead of rank 1's."""
    ddp.init()
    group = dist.new_group()
    state = {f"w{rank}": torch.ones(1)}
    saving = dcp.async_save(state, storage_writer=Writer("earlier"), process_group=group)
    try:
        ddp.events.wait_for("written", 2)
        emit("ready")
        idle()
    finally:
        emit("finally")
        saving.result()
        dcp.save(state, checkpoint_id="checkpoint", process_group=group)


class Writer(dcp.FileSystemWriter):
    def write_data(self, plan, planner):
        written = super().write_data(plan, planner)
        emit("written")
        if dist.get_rank() == 1 and HOW == "async":
            ddp.events.wait_for("finally", 2)
        elif dist.get_rank() == 1 and HOW != "ends":
            idle() if HOW == "is killed" else os._exit(3)
        return written


def planner():
    return dcp.DefaultSavePlanner(enable_plan_caching=True) if "JOB_CACHES" in os.environ else None


def saves_over_the_old_folder(rank):
    ddp.init()
    dcp.save({f"w{rank}": torch.zeros(1)}, checkpoint_id="checkpoint", planner=planner())
    try:
        emit("ready")
        idle()
    finally:
        state = {f"w{rank}": torch.ones(1)}
        dcp.save(state, storage_writer=Writer("checkpoint"), planner=planner())
