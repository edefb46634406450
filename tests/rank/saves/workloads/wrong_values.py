"""Workloads whose GPU tensors an abort of NCCL spoils. Rank 1 is the one that saves."""

import io
import os
import pickle
import threading
import time
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from safetensors.torch import save_file

import ddp
import events
import plain
from events import clean_up, emit, gate

HOW = os.environ.get("JOB_HOW", "")


class Holder:
    def __init__(self, tensor):
        self.tensor = tensor


def through_a_buffer(tensor, name):
    torch.save(tensor, buffer := io.BytesIO())
    Path(name).write_bytes(buffer.getvalue())


def opening_first(write):
    def open_and_write(tensor, name):
        with open(name, "wb") as file:
            write(tensor, file)

    return open_and_write


GUARDED = {
    "torch.save": lambda tensor, name: torch.save({"model": [Holder(tensor)]}, name),
    "legacy": lambda tensor, name: torch.save(tensor, name, _use_new_zipfile_serialization=False),
    "safetensors": lambda tensor, name: save_file({"w": tensor}, name),
    "dcp": lambda tensor, name: dcp.save({"w": tensor}, checkpoint_id=name, no_dist=True),
}
WRITERS = {
    **GUARDED,
    "buffer": through_a_buffer,
    "pickle": lambda tensor, name: Path(name).write_bytes(pickle.dumps(tensor.cpu())),
    "numpy.npy": lambda tensor, name: np.save(name, tensor.cpu().numpy()),
    "item": lambda tensor, name: Path(name).write_text(str(tensor.item())),
    "tolist": lambda tensor, name: Path(name).write_text(str(tensor.tolist())),
}


OPENED = {
    "open, torch.save": opening_first(torch.save),
    "open, pickle": opening_first(lambda tensor, file: (file.write(b"1"), tensor.cpu())),
    "unclosed": lambda tensor, name: torch.save(tensor, open(name, "wb")),  # noqa: SIM115
}


def contents(name):
    path = Path(name)
    return [each.read_bytes() for each in sorted(path.iterdir() if path.is_dir() else [path])]


def attempt(name, write):
    """Over a good file. Tells whether that was left as it was, and the error."""
    before, error = contents(name), None
    try:
        write()
    except Exception as caught:
        error = str(caught)
    finally:
        emit("tried", writer=name, kept=contents(name) == before, error=error)


def begin(rank):
    """Rank 0 fails at the test's word, and never joins the next collective."""
    ddp.init()
    if rank == 0:
        emit("ready")
        gate()
        plain.boom()
    for name, write in WRITERS.items():
        write(torch.full((1,), 7.0).cuda(), name)


def on_threads(*works):
    device = torch.cuda.current_device()
    threads = [
        threading.Thread(target=lambda work=work: (torch.cuda.set_device(device), work()))
        for work in works
    ]
    for each in threads:
        each.start()
    return threads


def saves_after_the_abort(rank):
    def save_all():
        for name in OPENED:
            Path(name).write_text("old")
        for name, write in (WRITERS | OPENED).items():
            attempt(name, lambda name=name, write=write: write(tensor, name))

    begin(rank)
    with clean_up():
        try:
            tensor = ddp.queue()
            emit("ready")
            tensor.cpu()
        finally:
            on_threads(save_all)[0].join() if HOW == "on a thread" else save_all()
            torch.ones(1).cuda().copy_(tensor)  # what does not leave the GPU is not refused


def saves_behind_the_stuck_work(rank):
    """Each writer is blocked from before the stop: on the main thread, or each on its own."""

    def save(name):
        return lambda: attempt(name, lambda: WRITERS[name](tensor, name))

    def save_a_copy():
        attempt("legacy", lambda: GUARDED["legacy"](tensor.cpu(), "legacy"))

    begin(rank)
    with clean_up():
        tensor = ddp.queue()
        threading.Timer(0.5, emit, ["ready"]).start()
        if HOW in WRITERS:
            return save(HOW)()
        for each in on_threads(save_a_copy, *(save(name) for name in WRITERS if name != "legacy")):
            each.join()


def keeps_snapshots(rank):
    """One from before the stuck work, and one from behind it."""
    begin(rank)
    good, bad = (torch.zeros(1, pin_memory=HOW == "pinned") for _ in range(2))
    good.copy_(torch.full((1,), 5.0).cuda())
    try:
        tensor = ddp.queue()
        emit("ready")
        if HOW == "slice":
            bad[:] = tensor
        bad.copy_(tensor, non_blocking=HOW == "pinned")
        torch.cuda.synchronize()
    finally:
        attempt("numpy.npy", lambda: np.save("numpy.npy", bad.numpy()[:1]))
        for snapshot in (bad, good):
            for name, write in GUARDED.items():
                attempt(name, lambda name=name, write=write, of=snapshot: write(of, name))
        emit("loaded", value=torch.load("legacy", weights_only=False).item())


def reads_in_the_clean_up_of_an_echo(rank):
    """There the stop's exception waits, so that the clean-up can end."""
    ddp.init()
    metrics = dist.new_group(backend="gloo")
    if rank == 0:
        emit("ready")
        gate()
        os._exit(3)
    WRITERS["pickle"](ddp.one(), "pickle")
    try:
        tensor = ddp.queue()
        emit("ready")
        dist.barrier(metrics)
    finally:
        attempt("pickle", lambda: WRITERS["pickle"](tensor, "pickle"))


def abort():
    group = dist.group.WORLD
    if HOW == "backend":
        group._get_backend(torch.device("cuda")).abort()
    else:
        group.abort() if HOW == "group" else dist.distributed_c10d._abort_process_group()


def aborts_by_itself(rank):
    """Rank 0 is absent. Rank 1 gives up, and rank 2 is next in the ring."""
    ddp.init()
    with clean_up():
        if rank == 0:
            return events.wait_for("finally", 2)
        tensor = ddp.queue()
        emit("queued")
        if rank == 2:
            return emit("saved", value=tensor.item())
        events.wait_for("queued", 2)
        abort()


def is_aborted_by_torch(rank):
    """Rank 0 is absent, or dies. Only rank 1 has a short timeout."""
    ddp.init()
    group = dist.new_group(timeout=timedelta(seconds=8 if (rank, HOW) == (1, "timeout") else 200))
    ddp.total(group)
    with clean_up():
        if rank == 0:
            events.wait_for("queued", 2)
            events.idle() if HOW == "timeout" else os._exit(3)
        tensor = ddp.queue(group)
        emit("queued")
        emit("saved", value=tensor.item())


def aborts_and_recovers(rank):
    ddp.init()
    if rank == 1:
        ddp.queue()
        abort()
        emit("aborted")
    events.wait_for("aborted")
    if dist.is_initialized():
        dist.destroy_process_group()
    ddp.init()
    torch.save(ddp.queue(), f"total{rank}")
    emit("read", value=ddp.total())


def aborts_an_idle_group(rank):
    with ddp.group():
        ddp.total(group := dist.new_group())
        group.abort()
        emit("read", value=ddp.total())


def aborts_an_idle_group_beside_slow_work(rank):
    with ddp.group():
        group = dist.new_group()
        HOW == "used" and ddp.total(group)
        os.environ["NCCL_SIM_COLLECTIVE_MS"] = "6000"
        tensor = ddp.queue()
        group.abort()
        emit("read", value=tensor.item())


def tells_its_contexts(rank):
    """Rank 1 has no context on GPU 0, unless the ranks must share that."""

    def contexts():
        gpus = range(torch.cuda.device_count())
        return [each for each in gpus if torch._C._cuda_hasPrimaryContext(each)]

    ddp.take_a_gpu()
    dist.init_process_group(
        ddp.BACKEND, device_id=torch.device("cuda", torch.cuda.current_device())
    )
    ddp.total()
    before, ddp.kept[:] = contexts(), [torch.zeros(1, pin_memory=True)]
    try:
        emit("ready")
        (gate(), plain.boom()) if rank == 0 else ddp.total()
    finally:
        time.sleep(2 * rank)  # the abort goes on after it has freed the read
        emit("contexts", before=before, after=contexts())


def saves_until_a_timeout(rank):
    """Rank 0 is absent. Only rank 1 has a short timeout, and rank 2 is next in the ring."""
    ddp.init()
    group = dist.new_group(timeout=timedelta(seconds=8 if rank == 1 else 200))
    Path(f"last{rank}").write_text("old")
    ddp.total(group)
    events.idle() if rank == 0 else WRITERS[HOW](ddp.queue(group), f"last{rank}")
