"""Data loaders, with a rank that needs more batches before it can save."""

import os
import signal
from signal import SIGTERM

from torch.utils.data import DataLoader

import events
from events import emit
from habits import tell


def save_with(loader):
    stop = []
    signal.signal(SIGTERM, lambda *_: stop.append(1))
    batches = iter(loader)
    total = sum(int(next(batches)) for _ in range(4))
    emit("ready")
    events.wait(lambda: stop)
    events.wait(lambda: False, 0.5)  # ample for a worker to die of the signal
    tell(f"saved {total + sum(map(int, batches))}")


def options():
    return {"num_workers": 1, "multiprocessing_context": os.environ.get("JOB_WORKERS", "fork")}


def plain(rank):
    save_with(DataLoader(range(20), **options()))


def torchdata(rank):
    from torchdata.stateful_dataloader import StatefulDataLoader

    save_with(StatefulDataLoader(range(20), **options()))


def monai(rank):
    from monai.data import ThreadDataLoader

    save_with(ThreadDataLoader(list(range(20)), num_workers=1, use_thread_workers=True))


def threads(rank):
    import multiprocessing.context
    import multiprocessing.dummy
    import queue
    import threading

    class Worker(multiprocessing.dummy.DummyProcess):
        pid = property(id)

        def terminate(self):
            pass

    class Pipe(queue.Queue):
        close = cancel_join_thread = lambda self: None

    class Threads(multiprocessing.context.SpawnContext):
        Process, Queue, Event = Worker, Pipe, staticmethod(threading.Event)

    save_with(DataLoader(range(20), num_workers=1, multiprocessing_context=Threads()))
