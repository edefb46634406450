"""Hangs that people have reported, rebuilt. Each names its report, on GitHub."""

import multiprocessing
import os
import signal
import subprocess
import threading

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import ddp
import events

FORK = multiprocessing.get_context("fork")


def world_too_large(rank):
    """pytorch/pytorch#49846"""
    address = f"tcp://localhost:{os.environ['JOB_PORT']}"
    dist.init_process_group("gloo", address, rank=rank, world_size=3)


def a_port_each(rank):
    """pytorch/pytorch#53395"""
    import socket

    with socket.create_server(("127.0.0.1", 0)) as probe:
        os.environ["MASTER_PORT"] = str(probe.getsockname()[1]) if rank else os.environ["JOB_PORT"]
    dist.init_process_group("gloo")


def sharded_model():
    from torch.distributed.fsdp import fully_shard

    ddp.init()
    return fully_shard(torch.nn.Linear(4, 4), reshard_after_forward=True)


def uneven_validation(rank):
    """pytorch/torchtitan#1617"""
    model, loss = sharded_model(), torch.zeros(1)
    with torch.no_grad():
        for _ in range(3 + rank):
            loss += model(torch.ones(4)).sum()  # a batch more
    dist.all_reduce(loss)


def state_on_rank_zero(rank):
    """huggingface/transformers#10596"""
    from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

    model = sharded_model()
    if rank == 0:
        get_model_state_dict(model, options=StateDictOptions(full_state_dict=True))  # alone
    dist.barrier()


def worker_inherits_a_lock(rank):
    """pytorch/pytorch#25158"""

    def collate(items):
        with lock:  # held at the fork
            return items

    ddp.init()
    lock = threading.Lock()
    with lock if rank else threading.Lock():
        loader = DataLoader(
            range(4), num_workers=1, collate_fn=collate, multiprocessing_context=FORK
        )
        batches = iter(loader)
    for _ in batches:
        ddp.total()


def joins_before_it_reads(rank):
    """TheDataLeek/black-arrow#17"""
    ddp.init()
    results = FORK.Queue()
    (child := FORK.Process(target=results.put, args=[bytes(10**6)], daemon=True)).start()
    child.join()


def gathers_by_the_data(rank):
    """roboflow/rf-detr#1085"""

    def gather(tensor):
        dist.all_gather([torch.empty(1), torch.empty(1)], tensor)

    def sync(boxes):
        if boxes:
            gather(torch.ones(1))  # only with boxes
        gather(torch.zeros(1))

    ddp.init()
    for image in range(60):
        sync(boxes=rank == 0 or image != 20)
    dist.barrier()


def reads_half_a_line(rank):
    """mlcommons/storage#391"""
    ddp.init()
    if rank == 0:
        with subprocess.Popen(["sh", "-c", "printf 10%; exec sleep 200"], stdout=-1) as child:
            child.stdout.readline()  # no newline comes
    dist.barrier()


def dies_at(number):
    if number == 2:
        signal.raise_signal(signal.SIGKILL)


def pool_loses_a_worker(rank):
    """mapillary/OpenSfM#190"""
    ddp.init()
    if rank == 0:
        FORK.Pool(2).map(dies_at, range(4))
    dist.barrier()


def evaluates_on_the_main_process(rank):
    """huggingface/transformers#31532"""
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    model = accelerator.prepare(torch.nn.Linear(1, 1))
    for step in range(4):
        accelerator.backward(model(torch.ones(1)))
        if step == 2 and accelerator.is_main_process:
            accelerator.gather_for_metrics(torch.ones(3))  # on one process
    events.idle()


def trainer(callbacks=None, **options):
    from transformers import Trainer, TrainingArguments

    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            return {"loss": (out := super().forward(x)).square().mean(), "logits": out}

    data = [{"x": torch.ones(4), "labels": 0}] * 64
    given = TrainingArguments("runs", use_cpu=True, ddp_backend="gloo", report_to=[], **options)
    return Trainer(Model(4, 1), given, train_dataset=data, eval_dataset=data, callbacks=callbacks)


def stops_early_on_one_rank(rank):
    """huggingface/transformers#17478"""
    from transformers import TrainerCallback

    class Early(TrainerCallback):
        def on_evaluate(self, args, state, control, **_):
            control.should_training_stop = rank == 0

    steps = {"eval_strategy": "epoch", "save_strategy": "epoch", "load_best_model_at_end": True}
    trainer([Early()], **steps).train()
