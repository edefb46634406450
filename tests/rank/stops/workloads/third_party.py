"""A registered backend that, like some vendors' libraries, hangs at exit unless it is shut down."""

import ctypes

import torch
import torch.distributed as dist

from events import emit

libc = ctypes.CDLL(None)
libc.calloc.restype = ctypes.c_void_p
kept = []


class Vendor(dist.ProcessGroup):
    def __init__(self, store, rank, size, timeout):
        super().__init__(rank, size)
        self.inner = dist.ProcessGroupGloo(store, rank, size, timeout)
        self.finalised = ctypes.c_void_p(libc.calloc(1, 64))
        libc.sem_init(self.finalised, 0, 0)
        libc["__cxa_atexit"](libc.sem_wait, self.finalised, None)

    def getBackendName(self):
        return "vendor"

    def allreduce(self, *arguments):
        return self.inner.allreduce(*arguments)

    def allgather(self, *arguments):
        return self.inner.allgather(*arguments)

    def broadcast(self, *arguments):
        return self.inner.broadcast(*arguments)

    def shutdown(self):
        emit("shut down")
        libc.sem_post(self.finalised)


def trains(rank):
    dist.Backend.register_backend("vendor", Vendor, devices=["cpu"])
    dist.init_process_group("vendor")
    linear = torch.nn.Linear(2, 2)
    model = torch.nn.parallel.DistributedDataParallel(linear, find_unused_parameters=True)
    model(torch.ones(1, 2)).sum().backward()
    kept.append(model)
    emit("ready")
