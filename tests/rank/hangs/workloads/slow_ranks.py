"""Jobs in which rank 1 is slow, and even ones. They sleep, so a busy machine changes little."""

import gc
import os
import random
import time
import weakref

import torch
import torch.distributed as dist

from nccl_spawn._rank.waits.sampling import WINDOW

import ddp
import events
import hangs

HOW = os.environ.get("JOB_HOW", "")
STEP, SLOW = 0.1, 0.25


class Data(torch.utils.data.Dataset):
    def __len__(self):
        return 10**6

    def __getitem__(self, index):
        if "input" in HOW and events.rank == 1:
            time.sleep(SLOW)  # input
        return torch.ones(4)


def hook(gradient):
    time.sleep(SLOW * ("hook" in HOW and events.rank == 1))  # hook


def steps():
    """Until the test has seen enough."""
    until = time.monotonic() + float(os.environ.get("JOB_SECONDS", events.LIFE))
    for step in range(events.LIFE * 10):
        yield step
        if step % 20 == 0:
            is_over = time.monotonic() > until or os.path.exists(os.environ["JOB_EVENTS"] + ".gate")
            dist.all_reduce(votes := torch.tensor(float(is_over)))
            if votes.item():
                return


def trains(rank):
    ddp.init()
    model = torch.nn.Linear(4, 4)
    if "FSDP2" in HOW:
        from torch.distributed.fsdp import fully_shard

        model = fully_shard(model)
    else:
        model = torch.nn.parallel.DistributedDataParallel(model)
    gc.freeze()
    litter = [[] for _ in range(3 * 10**6 * ("collection" in HOW and rank == 1))]
    events.emit("ready")
    loader = torch.utils.data.DataLoader(Data(), num_workers=int("workers" in HOW))
    for step, batch in zip(steps(), loader, strict=False):  # workers
        time.sleep(STEP * (random.uniform(0.5, 1.5) if "noise" in HOW else 1))
        if rank == 1:
            is_slow(step, litter)
        if "evaluation" in HOW and rank == 0 and step in (60, 62):
            time.sleep(12 if step == 60 else 4)
        loss = model(batch).sum()
        loss.register_hook(hook)
        loss.backward()


def is_slow(step, litter):
    until = time.monotonic() + SLOW * ("Python" in HOW)
    any(time.monotonic() > until for _ in range(10**9))  # Python
    for _ in range(3 * bool(litter)):
        gc.collect()  # collection
    if "pause" in HOW and step % 20 == 0:
        time.sleep(2)  # pause


def has_long_steps(rank):
    ddp.init()
    for _ in range(16):
        time.sleep(2 if HOW else random.uniform(2.8, 3.2))
        time.sleep(1.5 * rank * bool(HOW))  # a long step
        ddp.total()


def is_a_pipeline(rank):
    ddp.init()
    for _ in steps():
        time.sleep(SLOW if rank else STEP / 4)
        (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank)
        ddp.total()


def on_a_gpu(rank):
    """A slow GPU is a collective of rank 1's alone, which takes its time on the stream."""
    ddp.init()
    alone, tensor = dist.new_group([1]), hangs.ones()
    for _ in range(int(float(os.environ.get("JOB_SECONDS", events.LIFE)) / (STEP + SLOW))):
        time.sleep(STEP)
        if rank == 1 and HOW == "host":
            time.sleep(SLOW)  # host
        elif rank == 1:
            os.environ["NCCL_SIM_COLLECTIVE_MS"] = str(int(1000 * SLOW))
            dist.all_reduce(tensor, group=alone)
            os.environ["NCCL_SIM_COLLECTIVE_MS"] = "0"
        dist.all_reduce(tensor)
        tensor.item()


def comes_late_to_nccl(rank):
    """Rank 0 makes its group before a tally is taken, and rank 1 after. Then both only wait."""
    ddp.take_a_gpu()
    dist.init_process_group("gloo")
    dist.all_reduce(began := torch.tensor(time.time(), dtype=torch.double), dist.ReduceOp.MAX)
    time.sleep(rank * max(0, ((began.item() + 2) // WINDOW + 1) * WINDOW + 1.5 - time.time()))
    group, tensor = dist.new_group(backend="nccl"), hangs.ones()
    os.environ["NCCL_SIM_COLLECTIVE_MS"] = str(int(1000 * SLOW))
    for _ in range(int(2.5 * WINDOW / SLOW)):
        dist.all_reduce(tensor, group=group)
        tensor.item()


def drops_its_tensors(rank):
    """With no collector, only what somebody still refers to stays."""

    def step():
        dist.all_reduce(tensor := ddp.one())
        made[id(tensor)] = tensor
        time.sleep(STEP)

    made = weakref.WeakValueDictionary()
    gc.disable()
    with ddp.group():
        for _ in range(30):
            step()
        until = time.monotonic() + 10
        while made and time.monotonic() < until:
            time.sleep(0.01)
        events.emit("kept", tensors=len(made))
