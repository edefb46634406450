"""A Lightning script that starts its second rank itself. One step, or "ddp.deadlocks" in it."""

import signal
import sys

import lightning
import torch
import torch.distributed as dist

import events


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, number):
        events.rank = self.global_rank
        if sys.argv[1] == "ddp.deadlocks":
            try:
                events.emit("ready")
                dist.recv(torch.zeros(1), src=1 - self.global_rank)
            finally:
                events.emit("finally")
        return self.layer(torch.ones(1))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=1)


signal.alarm(events.LIFE)
options = {"accelerator": "cpu", "devices": 2, "strategy": "ddp", "barebones": True, "max_steps": 1}
lightning.Trainer(**options).fit(Model(), torch.utils.data.DataLoader(range(8)))
