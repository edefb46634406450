"""Workloads for what only NCCL has: CUDA graphs, network errors, slow aborts, odd counts."""

import ctypes
import importlib
import os
import signal
import time

import torch
import torch.distributed as dist

import nccl_spawn

import ddp
import events
import plain
from events import emit, gate

HOW = os.environ.get("JOB_HOW", "")


def captured(tensor, meanwhile=lambda: None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        dist.all_reduce(tensor)
        meanwhile()
    ddp.kept.append(graph)
    return graph


def ends_with_a_graph(rank):
    ddp.init()
    captured(tensor := ddp.one()).replay()
    emit("read", value=tensor.item())
    if HOW == "destroys":
        dist.destroy_process_group()


def stuck_in_a_graph(rank):
    with ddp.group():
        graph = captured(tensor := ddp.one())
        if rank == 0:
            plain.waits_bare()
        if HOW == "held by native code":
            hide(graph)
        dist.all_reduce(ddp.one())
        graph.replay()
        emit("ready")
        emit("read", value=tensor.item())


def replays_in_a_stop(rank):
    with ddp.group():
        graph = captured(tensor := ddp.one())
        if rank == 1:
            captured(ddp.one())  # never replayed, so no collective
        graph.replay()
        nccl_spawn.should_stop()
        emit("ready")
        while not nccl_spawn.should_stop():
            time.sleep(0.01)
        if rank == 0 and HOW == "replays alone":
            return
        if rank == 0:
            time.sleep(3)
        graph.replay()
        emit("read", value=tensor.item())


def hide(graph):
    from nccl_spawn._rank.groups import gpu_work

    ctypes.pythonapi.Py_IncRef(ctypes.py_object(graph))
    del gpu_work._graphs[graph]


def captures_in_a_stop(rank):
    with ddp.group():
        nccl_spawn.should_stop()
        emit("ready")
        while not nccl_spawn.should_stop():
            time.sleep(0.01)
        for _ in range(5):
            captured(tensor := ddp.one(), lambda: time.sleep(0.25)).replay()
            emit("read", value=tensor.item())


def stuck_after_a_network_error(rank):
    if HOW == "compiled":  # else torch imports this to report the error, which takes seconds
        importlib.import_module("torch._inductor.codecache")
    with ddp.group():
        emit("ready")
        if rank == 0:
            gate()
            os._exit(3)
        emit("read", value=ddp.total())


def stuck_behind_many(rank):
    with ddp.group():
        if rank == 0:
            plain.waits_bare()
        tensor = ddp.one()
        for _ in range(30):
            dist.all_reduce(tensor)
        emit("ready")
        emit("read", value=tensor.item())


def stages_save_together(rank):
    """Counts as in torch 2.4 and 2.5, where each batch of sends adds to the collectives'."""
    backend, batches = dist.ProcessGroupNCCL, 0
    count = backend._get_sequence_number_for_group
    backend._get_sequence_number_for_group = lambda self: count(self) + batches
    with ddp.group():
        for peer in [1] if rank != 1 else [0, 2]:
            operation = dist.irecv if rank == 1 else dist.isend
            for work in dist.batch_isend_irecv([dist.P2POp(operation, ddp.one(), peer)]):
                work.wait()
            batches += 1
        try:
            plain.waits_bare()
        except KeyboardInterrupt:
            time.sleep(3 * (rank != 1))
            emit("read", value=ddp.total())
            raise


def leaves_before_its_peer(rank):
    if rank == 1:
        signal.signal(signal.SIGINT, lambda *_: None)
    with ddp.group():
        if rank == 0:
            plain.waits_bare()
        emit("ready")
        events.wait_for("finally")
        time.sleep(3)  # ample for rank 0 to exit, were it free to
        [peer] = [each["pid"] for each in events.read("finally")]
        emit("looked", peer_is_there=os.path.exists(f"/proc/{peer}/fd/0"))


def shuts_down_with_stuck_work(rank):
    ddp.init()
    emit("ready")
    if rank == 1:
        ddp.queue()
        nccl_spawn.shutdown()
        emit("shut")
    events.wait_for("shut")
