"""Ordinary scripts for three training libraries. Only the events are not as a user would write."""

import gc
import os

import torch
from torch.utils.data import DataLoader, TensorDataset

from events import emit, wait

STEPS = int(os.environ["JOB_STEPS"])


def data():
    return DataLoader(TensorDataset(torch.randn(64, 4), torch.randn(64, 1)), 4, num_workers=1)


def __getattr__(name):
    """ddp_spawn pickles the model by its name. Only Lightning's tests pay for this import."""
    if name != "Model":
        raise AttributeError(name)
    global Model
    import lightning as L

    class Model(L.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(4, 1)

        def training_step(self, batch):
            if self.global_step == 2:
                emit("ready")
                # Lightning deadlocks, under any launcher, if its ranks see it in different steps.
                if "JOB_AWAITS_SIGTERM" in os.environ:
                    wait(lambda: self.trainer.received_sigterm)
            return torch.nn.functional.mse_loss(self.layer(batch[0]), batch[1])

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.01)

    return Model


def lightning(rank, strategy="ddp"):
    import lightning as L

    trainer = L.Trainer(
        accelerator="cpu",
        devices=2,
        strategy=strategy,
        max_steps=STEPS,
        logger=False,
        callbacks=[L.pytorch.callbacks.OnExceptionCheckpoint(".")],
    )
    trainer.fit(__getattr__("Model")(), data())
    assert trainer.world_size == 2


def accelerate(rank):
    from accelerate import Accelerator

    accelerator = Accelerator(cpu=True)
    assert accelerator.num_processes == 2
    model = torch.nn.Linear(4, 1)
    model, optimizer, loader = accelerator.prepare(
        model, torch.optim.SGD(model.parameters(), lr=0.01), data()
    )
    for epoch in range(STEPS // len(loader)):
        for inputs, targets in loader:
            optimizer.zero_grad()
            accelerator.backward(torch.nn.functional.mse_loss(model(inputs), targets))
            optimizer.step()
        if epoch == 0:
            emit("ready")
    # Under any launcher, a DDP model that outlives its Gloo group can deadlock as it is freed.
    model, optimizer = accelerator.free_memory(model, optimizer)
    gc.collect()
    accelerator.end_training()


def transformers(rank):
    from transformers import (
        GPT2Config,
        GPT2LMHeadModel,
        Trainer,
        TrainerCallback,
        TrainingArguments,
    )

    class Ready(TrainerCallback):
        def on_step_end(self, args, state, control, **others):
            if state.global_step == 2:
                emit("ready")

    config = GPT2Config(vocab_size=32, n_positions=8, n_embd=8, n_layer=1, n_head=1)
    arguments = TrainingArguments(
        "model", max_steps=STEPS, use_cpu=True, ddp_backend="gloo", save_strategy="no", report_to=[]
    )
    rows = [{"input_ids": row, "labels": row} for row in torch.randint(32, (64, 8))]
    Trainer(GPT2LMHeadModel(config), arguments, train_dataset=rows, callbacks=[Ready()]).train()
    assert arguments.world_size == 2
