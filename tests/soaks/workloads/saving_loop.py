"""A training loop that saves every few steps, for soak_saves.py. JOB_PLAN says how."""

import json
import os
import random
import signal
import sys
import time
from pathlib import Path

import model_files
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
    """The sum over the ranks of (rank + 1) * (step + 1). On a GPU it is only queued."""
    tensor = torch.full((4,), (events.rank + 1.0) * (step + 1))
    tensor = tensor if ddp.BACKEND == "gloo" else tensor.cuda()
    dist.all_reduce(tensor)
    return tensor


def save_alone(step, tensor):
    Path(f"new-{events.rank}").write_text(json.dumps(tensor.tolist()))
    os.rename(f"new-{events.rank}", f"alone-{step}-{events.rank}")


def fail_if_told():
    if events.rank == PLAN["victim"] and os.path.exists(os.environ["JOB_EVENTS"] + ".gate"):
        plain.boom() if PLAN["fault"] == "raises" else os._exit(3)


def trains(rank):
    def save_model():
        if model:
            rows = [torch.full((4,), float(latest[0])), latest[1], *model.rows()]
            model_files.write(PLAN["writer"], rows, f"model-{rank}", PLAN["by_rename"])

    signals, saving = [], None
    model = PLAN["writer"] and model_files.Model(PLAN["optimizer"])
    is_over = nccl_spawn.should_stop if PLAN["habit"] == "should_stop" else lambda: signals
    handlers = {
        "handler": lambda *_: signals.append(1),
        "handler saves": lambda *_: (save_model(), sys.exit(1)),
    }
    if handler := handlers.get(PLAN["habit"]):
        for signum in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(signum, handler)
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
            latest = step, compute(step)
            save_alone(step, tensor := latest[1].cpu())
            model and model.update(tensor)
            if step % PLAN["every"] == 0:
                save_model()
            options = {"storage_writer": Writer(step), "process_group": group}
            if step % PLAN["every"] == 0 and PLAN["kind"] == "sync":
                dcp.save({f"w{rank}": tensor}, **options)
            elif step % PLAN["every"] == 0 and PLAN["kind"] == "async":
                saving and saving.result()
                saving = dcp.async_save({f"w{rank}": tensor}, **options)
                emit("staged", step=step)
    finally:
        try:
            save_model()
        except RuntimeError as error:
            emit("refused", why=str(error))
        if saving and PLAN["ending"] == "awaits":
            saving.result()
        if PLAN["ending"] != "leaves":
            dist.destroy_process_group()
