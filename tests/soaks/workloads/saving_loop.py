"""A training loop that saves every few steps, for soak_saves.py. JOB_PLAN says how."""

import json
import os
import random
import signal
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp

import nccl_spawn

import ddp
import events
import plain
from events import emit

PLAN = json.loads(os.environ.get("JOB_PLAN", "{}"))


def chance(*about):
    return random.Random(repr((PLAN["seed"], events.rank, *about)))


class Writer(dcp.FileSystemWriter):
    def __init__(self, step):
        super().__init__(f"step-{step}")
        self.step = step

    def write_data(self, *args):
        emit("writing", step=self.step)
        time.sleep(chance("write", self.step).uniform(0, PLAN["write"]))
        return super().write_data(*args)


def compute(step):
    """The sum over the ranks of (rank + 1) * (step + 1)."""
    tensor = torch.full((4,), (events.rank + 1.0) * (step + 1))
    tensor = tensor if ddp.BACKEND == "gloo" else tensor.cuda()
    dist.all_reduce(tensor)
    return tensor.cpu()


def save_alone(step, tensor):
    Path(f"new-{events.rank}").write_text(json.dumps(tensor.tolist()))
    os.rename(f"new-{events.rank}", f"alone-{step}-{events.rank}")


def fail_if_told():
    if events.rank == PLAN["victim"] and os.path.exists(os.environ["JOB_EVENTS"] + ".gate"):
        plain.boom() if PLAN["fault"] == "raises" else os._exit(3)


def trains(rank):
    signals, saving = [], None
    is_over = nccl_spawn.should_stop if PLAN["habit"] == "should_stop" else lambda: signals
    if PLAN["habit"] == "handler":
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signum, lambda *_: signals.append(1))
    ddp.init()
    is_shared = ddp.BACKEND == "gloo" and PLAN["kind"] == "sync" and PLAN["seed"] % 2
    group = None if is_shared else dist.new_group(backend="gloo")
    try:
        for step in range(2000):
            if is_over():
                break
            if step == 1:
                emit("ready")
            fail_if_told()
            # A long step puts a rank's collective near the moment of a neighbour's abort.
            pause = chance("step", step)
            time.sleep(pause.uniform(0.8, 1.6) if pause.random() < 0.15 else pause.uniform(0, 0.1))
            tensor = compute(step)
            save_alone(step, tensor)
            options = {"storage_writer": Writer(step), "process_group": group}
            if step % PLAN["every"] == 0 and PLAN["kind"] == "sync":
                dcp.save({f"w{rank}": tensor}, **options)
            elif step % PLAN["every"] == 0:
                saving and saving.result()
                saving = dcp.async_save({f"w{rank}": tensor}, **options)
                emit("staged", step=step)
    finally:
        if saving and PLAN["ending"] == "awaits":
            saving.result()
        if PLAN["ending"] != "leaves":
            dist.destroy_process_group()
