"""Healthy jobs on NCCL, whose ranks all stay at a read for longer than a verdict takes."""

import os
import time

import torch
import torch.distributed as dist

import ddp
from hangs import LONG, ones


class Groups:
    """Made and used beforehand, since a first use blocks. Rank 0 and rank 1 do the crossing."""

    def __init__(self):
        self.rank = dist.get_rank()
        self.pair = [dist.new_group(), dist.new_group()]
        self.slow, self.tensors = dist.new_group(), [ones(4) for _ in range(4)]
        for group in (*self.pair, self.slow):
            ddp.total(group)
        for source, group in enumerate(self.pair if self.rank < 2 else ()):
            (dist.send if self.rank == source else dist.recv)(
                tensor := ones(), 1 - self.rank, group
            )
            tensor.item()
        ddp.total()

    def slow_kernel(self):
        """The simulation's own take no time, so a collective that all ranks make stands in."""
        os.environ["NCCL_SIM_COLLECTIVE_MS"] = str(1000 * LONG)
        dist.all_reduce(self.tensors[3], group=self.slow)
        self.tensors[3].cpu()
        os.environ["NCCL_SIM_COLLECTIVE_MS"] = "0"


def receive_ahead(groups):
    if groups.rank < 2:
        with torch.cuda.stream(torch.cuda.Stream()):
            dist.recv(groups.tensors[0], 1 - groups.rank, groups.pair[1 - groups.rank])


def side_stream(groups, meanwhile=Groups.slow_kernel):
    receive_ahead(groups)
    meanwhile(groups)
    if groups.rank < 2:
        dist.send(groups.tensors[1], 1 - groups.rank, groups.pair[groups.rank])


def side_stream_and_cpu(groups):
    class Slow:
        """An operator that runs no Python for so long, as a large product does."""

        __getitem__ = staticmethod(time.sleep)

    side_stream(groups, lambda _: Slow()[LONG])


def read_on_a_side_stream(groups):
    """What the default stream waits for is sent later, from the other."""
    if groups.rank < 2:
        dist.recv(groups.tensors[0], 1 - groups.rank, groups.pair[1 - groups.rank])
    with torch.cuda.stream(torch.cuda.Stream()):
        groups.slow_kernel()
        if groups.rank < 2:
            dist.send(groups.tensors[1], 1 - groups.rank, groups.pair[groups.rank])


def coalesced(groups):
    with dist._coalescing_manager(device=groups.tensors[0].device):
        for root, tensor in zip((0, 1, 0), groups.tensors, strict=False):
            dist.broadcast(tensor, root)
    groups.slow_kernel()


def functional_send(groups):
    operators, tensor = torch.ops._c10d_functional, groups.tensors[0]
    for source, group in enumerate(groups.pair if groups.rank < 2 else ()):
        if groups.rank == source:
            operators.wait_tensor(operators.isend(tensor, 1 - source, 0, group.group_name))
        else:
            dist.recv(tensor, source, group)
    groups.slow_kernel()


def functional_crosswise(groups):
    operators = torch.ops._c10d_functional
    first, second = groups.pair[:: -1 if groups.rank else 1]
    early = operators.all_reduce_(groups.tensors[0], "sum", first.group_name)
    groups.slow_kernel()
    late = operators.all_reduce_(groups.tensors[1], "sum", second.group_name)
    operators.wait_tensor(early), operators.wait_tensor(late)


def run(name):
    globals()[name](Groups())
    torch.cuda.synchronize()
    ddp.total()


def one_kind(rank):
    with ddp.group():
        run(os.environ["JOB_HOW"])


def deadlocks_after_a_batch(rank):
    with ddp.group():
        coalesced(Groups())
        dist.all_reduce(tensor := ones(1 + rank))
        tensor.cpu()
