"""As a rank: prints the microseconds that the ledger adds to one operation and the wait for it.

A real operation's noise is a hundred times that. So the real wrappers get a real group, tensor and
Work, but stand before a method that does nothing.
"""

import statistics
import timeit

import torch.distributed as dist

from nccl_spawn._rank.patches import operations

import ddp

ddp.init()
group, tensors, options = dist.group.WORLD, [ddp.one()], dist.AllreduceOptions()
work = dist.all_reduce(tensors[0], async_op=True)
work.wait()


def nothing(*arguments):
    return work


def microseconds(call, wait, *arguments):
    def operation():
        wait(call(group, *arguments))

    return statistics.median(timeit.repeat(operation, number=10_000, repeat=21)) * 100


wait = operations._wait(nothing)
calls = [
    (operations._collective("all_reduce", 0, nothing), tensors, options),
    (operations._message("send", nothing), tensors, 1, 0),
]
if dist.get_rank() == 0:
    for call, *arguments in calls:
        print(microseconds(call, wait, *arguments) - microseconds(nothing, nothing, *arguments))
