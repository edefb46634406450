"""Workloads whose distributed checkpoint meets a stop."""

import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from own_saves import HOW, SLOW, step_with_rank_one_absent

import ddp
import events
import plain
from events import clean_up, emit, idle


class SlowWriter(dcp.FileSystemWriter):
    """Slow on one rank, so that the others wait for it in the checkpoint's group."""

    def __init__(self, path="checkpoint", slow_rank=1):
        super().__init__(path)
        self.slow_rank = slow_rank

    def write_data(self, *args):
        emit("writing")
        time.sleep(SLOW * (events.rank == self.slow_rank))
        return super().write_data(*args)


def state(value=None):
    return {f"w{events.rank}": torch.full((9,), 7.0) if value is None else value}


def async_save_beside_a_step(rank):
    with ddp.group():
        saving = dcp.async_save(
            state(), storage_writer=SlowWriter(), process_group=dist.new_group(backend="gloo")
        )
        try:
            step_with_rank_one_absent()
        finally:
            if HOW == "awaited":
                saving.result()


def async_save_beside_a_backward(rank):
    """DDP waits in native code, where no frame names the group."""
    ddp.init()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
    dcp.async_save(state(), storage_writer=SlowWriter(), process_group=dist.new_group())
    with clean_up():
        step_with_rank_one_absent(lambda: model(torch.ones(2)).sum().backward())


def async_save_on_the_default_group(rank):
    ddp.BACKEND = "cpu:gloo,cuda:nccl"
    with ddp.group():
        dcp.async_save(state(), storage_writer=SlowWriter())
        step_with_rank_one_absent()


def async_save_on_a_thread_that_is_slow_to_start(rank):
    def run(thread, original=threading.Thread.run):
        emit("starting")
        time.sleep(2 * rank)
        original(thread)

    with ddp.group():
        group, threading.Thread.run = dist.new_group(), run
        dcp.async_save(state(), checkpoint_id="checkpoint", process_group=group)
        idle()


def sync_save(rank):
    with ddp.group():
        dcp.save(state(), storage_writer=SlowWriter())
        idle()


def sync_save_that_a_peer_never_enters(rank):
    with ddp.group():
        try:
            emit("ready")
            if rank == 1:
                idle()
            dcp.save(state(), checkpoint_id="checkpoint")
        finally:
            dcp.save(state(), checkpoint_id="last")


def survivors_save_together(rank):
    with ddp.group():
        pair = dist.new_group([0, 1], backend="gloo")
        signal.signal(signal.SIGTERM, lambda *_: None)
        if rank == 2:
            events.wait_for("writing", 2)
            plain.segfault()
        dcp.save(state(), storage_writer=SlowWriter(), process_group=pair)


def saves_again_in_finally(rank):
    with ddp.group():
        group, tensor = dist.new_group(backend="gloo"), ddp.one()
        saving = dcp.async_save(state(), storage_writer=SlowWriter(), process_group=group)
        try:
            step_with_rank_one_absent(lambda: (dist.all_reduce(tensor), tensor.item()))
        finally:
            saving.result()
            with suppress(Exception):
                dcp.save(state(tensor.cpu()), checkpoint_id="last", process_group=group)


def saves_through_a_process(rank):
    from torch.distributed.checkpoint import state_dict_saver

    class Stager:
        def stage(self, given):
            return ThreadPoolExecutor().submit(lambda: {k: v.cpu() for k, v in given.items()})

    def save(tensor, name, **options):
        kind = state_dict_saver.AsyncCheckpointerType.PROCESS
        options |= {"checkpoint_id": name, "process_group": group, "async_checkpointer_type": kind}
        saving = dcp.async_save(state(tensor), **options)
        return getattr(saving, "upload_completion", saving)

    with ddp.group():
        group, tensor = dist.new_group(backend="gloo"), ddp.one()
        save(None, "checkpoint").result()
        if rank == 0:
            dist.all_reduce(tensor)
        if HOW == "staged on a thread":
            saving = save(tensor, "last", async_stager=Stager())
        try:
            step_with_rank_one_absent(tensor.item)
        finally:
            with suppress(Exception):
                (saving if HOW else save(tensor, "last")).result()


def recovers(rank):
    ddp.init()
    try:
        if rank == 1:
            ddp.queue()
            plain.boom()
        events.wait_for("destroyed")
    except ValueError:
        dist.destroy_process_group()
        emit("destroyed")
    else:
        dist.destroy_process_group()
    ddp.init()
    dcp.save(state(), checkpoint_id="checkpoint", process_group=dist.new_group(backend="gloo"))
