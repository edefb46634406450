"""What the batch scripts run as train.py. JOB_HOW says how it goes."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist

import nccl_spawn

import events
from events import emit

HOW = os.environ.get("JOB_HOW", "")
NAMES = ["WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE", "GROUP_RANK", "MASTER_PORT"]


def trains():
    """Until it is stopped, and after that for five steps."""
    saved = Path("checkpoint")
    first = step = int(saved.read_text()) if saved.exists() else 0
    while not nccl_spawn.should_stop() and not (first and step == first + 5):
        dist.all_reduce(torch.ones(1))
        time.sleep(0.05)
        if (step := step + 1) == first + 2:
            emit("ready", first=first)
    if "fails in its save" in HOW and events.rank == 1:
        raise OSError("no space")
    emit("saving")
    "slowly" in HOW and events.gate()
    dist.barrier()
    events.rank or saved.write_text(str(step))
    emit("saved", step=step)


def lightning_trains():
    import lightning

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = torch.nn.Linear(1, 1)

        def training_step(self, batch, number):
            time.sleep(0.05)
            if not hasattr(self, "first"):
                self.first = self.global_step
                emit("ready", first=self.first)
            self.trainer.should_stop = self.first > 0
            return self.layer(torch.ones(1))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)

    options = {"accelerator": "cpu", "devices": 1, "num_nodes": 2, "strategy": "ddp"}
    trainer = lightning.Trainer(**options, enable_progress_bar=False, logger=False, max_epochs=1)
    trainer.fit(Model(), torch.utils.data.DataLoader(range(10**4)))


signal.alarm(events.LIFE)
emit("began", host=os.uname().nodename, **{name: int(os.environ[name]) for name in NAMES})
if HOW == "lightning":
    sys.exit(lightning_trains())
dist.init_process_group("gloo")
dist.all_reduce(total := torch.ones(1))
emit("met", total=total.item())
if HOW == "waits":
    events.gate()
elif HOW == "deadlocks at first" and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
    dist.recv(total, (events.rank + 1) % dist.get_world_size())
elif HOW == "raises":
    events.rank == 3 and int("boom")
    events.idle()
elif HOW == "ignores the signal":
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    subprocess.Popen("setsid sleep 200 &", shell=True)
    emit("ready")
    events.idle()
elif HOW.startswith("trains"):
    trains()
