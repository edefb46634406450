"""Train a small classifier with DDP: on NCCL if there is a GPU for each rank, else on Gloo.

    nccl-spawn --nproc-per-node 2 examples/train_ddp.py    # under the command line
    python examples/train_ddp.py --nprocs 2                # under nccl_spawn.start

Ctrl-C stops all ranks after the same step. With --checkpoint they save, and the next run resumes.
"""

import argparse
import os
import tempfile
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset

import nccl_spawn


class Spirals(Dataset):
    """Item i is a batch of points on three spirals, the same in every run."""

    def __getitem__(self, index: int) -> tuple[torch.Tensor, torch.Tensor]:
        generator = torch.Generator().manual_seed(index)
        arm = torch.randint(3, (128,), generator=generator)
        radius = torch.rand(128, generator=generator)
        angle = 2.1 * arm + 5 * radius + 0.2 * torch.randn(128, generator=generator)
        return torch.stack([radius * angle.cos(), radius * angle.sin()], dim=1), arm


def train(rank: int, world_size: int, address: str, options: argparse.Namespace) -> None:
    on_gpu = torch.cuda.device_count() >= int(os.environ.get("LOCAL_WORLD_SIZE", world_size))
    device = torch.device(f"cuda:{os.environ.get('LOCAL_RANK', rank)}" if on_gpu else "cpu")
    if on_gpu:
        torch.cuda.set_device(device)
    torch.set_num_threads(1)
    dist.init_process_group("nccl" if on_gpu else "gloo", address, rank=rank, world_size=world_size)
    try:
        run_steps(rank, world_size, device, options)
    finally:
        dist.destroy_process_group()


def run_steps(
    rank: int, world_size: int, device: torch.device, options: argparse.Namespace
) -> None:
    torch.manual_seed(0)
    layers = nn.Linear(2, 128), nn.ReLU(), nn.Linear(128, 128), nn.ReLU(), nn.Linear(128, 3)
    model = DistributedDataParallel(nn.Sequential(*layers).to(device))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05, momentum=0.9)
    step = 0
    if options.checkpoint and os.path.exists(options.checkpoint):
        saved = torch.load(options.checkpoint, map_location=device)
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]

    batches = range(step * world_size + rank, options.steps * world_size, world_size)
    first, began = step, time.perf_counter()
    for points, labels in DataLoader(Spirals(), batch_size=None, sampler=batches, num_workers=2):
        if nccl_spawn.should_stop():
            break
        loss = nn.functional.cross_entropy(model(points.to(device)), labels.to(device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        step += 1
        if step == first + 1:  # the first step also waits for the loader's workers to start
            began = time.perf_counter()
        if rank == 0 and (step == 1 or step % 50 == 0):
            print(f"step {step}: loss {loss.item():.3f}", flush=True)

    if rank == 0:
        each = 1000 * (time.perf_counter() - began) / max(1, step - first - 1)
        print(f"ended after step {step}, at {each:.3f} ms a step", flush=True)
        if options.checkpoint:
            state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
            torch.save(state, options.checkpoint + ".new")
            os.replace(options.checkpoint + ".new", options.checkpoint)


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a small classifier with DDP.")
    parser.add_argument("--steps", type=int, default=500)
    parser.add_argument("--checkpoint", help="save here at the end, and resume from here")
    parser.add_argument("--nprocs", type=int, default=2, help="ranks, when run without a launcher")
    options = parser.parse_args()
    if "RANK" in os.environ:
        train(int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"]), "env://", options)
    else:
        with tempfile.TemporaryDirectory() as folder:
            arguments = options.nprocs, f"file://{folder}/store", options
            nccl_spawn.start(train, arguments, nprocs=options.nprocs)


if __name__ == "__main__":
    main()
