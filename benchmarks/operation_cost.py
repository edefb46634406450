"""As a rank: prints the microseconds that the ledger adds to an all_reduce, and to a send.

A real operation's noise is many times that. So torch.distributed's own functions are timed on a
real group, over methods that do nothing, with our wrappers and without.
"""

import statistics
import timeit

import torch.distributed as dist

from nccl_spawn._rank.waits import ledger

import ddp

ddp.init()
tensor = ddp.one()
work = dist.all_reduce(tensor, async_op=True)
work.wait()
blocking = None if ddp.BACKEND == "nccl" else work  # what a synchronous collective returns
plain = [lambda *_: blocking, lambda *_: work, lambda _: True]
wrapped = [
    ledger.noting("all_reduce", 0, plain[0]),
    ledger.noting("send", 0, plain[1]),
    ledger.noting_waits(plain[2]),
]


def microseconds(operation, methods):
    dist.ProcessGroup.allreduce, dist.ProcessGroup.send, dist.Work.wait = methods
    return timeit.timeit(operation, number=2000) * 500


if dist.get_rank() == 0:
    for each in (lambda: dist.all_reduce(tensor), lambda: dist.send(tensor, 1)):
        added = (microseconds(each, wrapped) - microseconds(each, plain) for _ in range(51))
        print(statistics.median(added))
