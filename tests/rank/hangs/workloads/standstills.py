"""Jobs that stand still with no proof of a deadlock, and ones that only seem to."""

import atexit
import multiprocessing
import os
import signal
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from datetime import timedelta

import torch
import torch.distributed as dist

import ddp
import events
import hangs
from events import emit, gate, idle

HOW = os.environ.get("JOB_HOW", "")
LONG = 16  # seconds: longer than a standstill takes to be told


def late(rank):
    if rank == 1:
        idle()  # before its first group
    ddp.init()


def one_seat(rank):
    dist.init_process_group("gloo", rank=1, world_size=2)


def all_are_rank_0(rank):
    dist.init_process_group("gloo", rank=0, world_size=2)


def has_a_heartbeat(rank):
    """The thread has a group of its own. The main threads wait for it, or for each other."""

    def beat():
        for _ in range(2 * (LONG if HOW == "joined" else events.LIFE)):
            ddp.total(group)
            time.sleep(0.5)

    ddp.init()
    group = dist.new_group()
    (thread := threading.Thread(target=beat, name="heartbeat", daemon=True)).start()
    if HOW == "joined":
        return thread.join()
    return dist.recv(torch.zeros(1), src=1 - rank)  # beside a heartbeat


def groups_differ(rank):
    ddp.init()
    for members in ([0, 1], [1, 2]):
        if rank in members:
            dist.new_group(members)
    dist.barrier()


def task(row):
    idle()  # in a pool's task


def awaits_a_pool(rank):
    ddp.init()
    if rank == 0 and HOW == "datasets":
        import datasets

        datasets.Dataset.from_dict({"x": [1, 2]}).map(task, num_proc=2)
    elif rank == 0:
        ProcessPoolExecutor(1, multiprocessing.get_context(HOW)).submit(task, 0).result()
    ddp.total()


def ends_beside_a_thread(rank):
    ddp.init()
    threading.Thread(target=lambda: threading.Event().wait(events.LIFE), name="uploads").start()


def ends_with_an_unread_queue(rank):
    ddp.init()
    dist.destroy_process_group()
    ddp.kept.append(results := multiprocessing.Queue())
    results.put(bytes(10**6))


def polls_a_lock(rank):
    import filelock
    from torch.utils.file_baton import FileBaton

    ddp.init()
    if HOW == "filelock":
        with type("AsInductors", (filelock.FileLock,), {})("build.lock"):
            idle()
    open("build.lock", "a").close()
    FileBaton("build.lock").wait()


def spins_on_a_file(rank):
    ddp.init()
    while not os.path.exists("done"):  # at full speed
        pass


def tags_differ(rank):
    def prefetch():
        gate()
        torch.ones(1)

    threading.Thread(target=prefetch, name="prefetch", daemon=True).start()
    ddp.init()
    (dist.recv if rank else dist.send)(torch.ones(1), 1 - rank, tag=7 + rank)


def spins_on_the_gpu(rank):
    """As CUDA's wait does. The simulation's sleeps, so another thread uses the CPU."""
    ddp.init()
    tensor = hangs.ones()
    if rank == 0:
        idle()  # and never comes
    threading.Thread(target=computes, args=[events.LIFE], daemon=True).start()
    dist.all_reduce(tensor)
    tensor.item()


def is_paused(rank):
    ddp.init()
    rank and signal.raise_signal(signal.SIGSTOP)
    ddp.total()


def sleeps_twice_at_one_line_and_then_at_another(rank):
    ddp.init()
    for _ in range(2):
        time.sleep(LONG * rank)
        ddp.total()
    gate()


def computes(seconds=LONG):
    until = time.monotonic() + seconds
    while time.monotonic() < until:
        sum(range(10**6)), time.sleep(0.01)


def writes():
    with open(os.devnull, "wb", 0) as file:
        for _ in range(LONG * 10):
            file.write(bytes(10**5)), time.sleep(0.1)


def downloads():
    with socket.create_server(("127.0.0.1", 0)) as server:
        ends = socket.create_connection(server.getsockname()), server.accept()[0]
        for _ in range(LONG * 10):
            ends[0].send(bytes(10**4)), ends[1].recv(10**5), time.sleep(0.1)


def sleeps_with_the_gil(rank):
    ddp.init()
    rank or events.ctypes.PyDLL(None).sleep(100)
    for _ in range(200):
        ddp.total(), time.sleep(0.1)


def waits_in_an_exit_handler(rank):
    ddp.init()
    atexit.register(dist.recv, torch.ones(1), 1 - rank)


def works(rank):
    """Rank 1 waits meanwhile."""
    code = f"import time; until = time.time() + {LONG}\nwhile time.time() < until: pass"
    ways = {"computes": computes, "writes": writes, "downloads": downloads}
    ways["child"] = lambda: subprocess.run(["setsid", "-w", sys.executable, "-c", code])
    ddp.init()
    rank or ways[HOW]()
    ddp.total()


def is_starved(rank):
    """Its child gets 1.5% of a core, as one of many compilers does on a full machine."""
    code = f"import os, time; until = time.time() + {LONG}; os.nice(19)\n"
    code += "while time.time() < until: pass\nos.mkdir('done'); os._exit(0)"
    ddp.init()
    if rank == 0:
        os.sched_setaffinity(0, {min(os.sched_getaffinity(0))})
        with subprocess.Popen([sys.executable, "-c", code]):
            while not os.path.exists("done"):
                pass
    ddp.total()


def sleeps_with_no_group(rank):
    time.sleep(LONG)


def is_at_a_prompt(rank):
    import pdb

    ddp.init()
    if rank == 0:
        with subprocess.Popen(f"sleep {LONG}; echo c", shell=True, stdout=-1, text=True) as user:
            pdb.Pdb(stdin=user.stdout, stdout=sys.stdout).set_trace()
            time.sleep(1)
    ddp.total()


def outlasts_the_groups_timeout(rank):
    """Rank 2 is late. Rank 3 is as slow, but is not awaited."""
    ddp.init()
    group = dist.new_group([0, 1, 2], timedelta(seconds=4))
    rank == 3 or ddp.total(group)
    if "handler" in HOW:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    if rank == 2:
        idle()  # too slow
    idle() if rank == 3 else ddp.total(group)


def goes_on_after_a_wait(rank):
    """Rank 1 comes late, or the group's timeout ends rank 0's wait. Rank 2 is not awaited."""
    ddp.init()
    group = dist.new_group([0, 1], timedelta(seconds=8))
    if rank < 2:
        ddp.total(group)
        for each in (0, 1):  # which connects them
            (dist.recv if each == rank else dist.send)(ddp.one(), 1 - rank, group)
    if rank == 0 and HOW == "recv":
        dist.recv(tensor := ddp.one(), 1, group)
        tensor.item()
    elif rank == 0:
        ddp.total(group)
    elif rank == 1 and HOW == "comes":
        time.sleep(4)
        ddp.total(group)
    emit("went on")
    idle()


def reduce():
    dist.all_reduce(torch.ones(1))


def falls_out_of_step(rank):
    """Two differences that do no harm come first."""
    ddp.init()
    for root in (0, 1):
        if rank == root:
            dist.broadcast(torch.ones(1), root)
        else:
            dist.broadcast(torch.zeros(1), root)
    for step in range(3000 if HOW == "long ago" else 100):
        reduce()  # the loss
        if step == 3 and rank == 0 and HOW != "never":
            reduce()  # one too many
        reduce()  # the norm
    if HOW == "never" and rank == 0:
        reduce()
    HOW == "leaves" or dist.barrier()


def hangs_in_a_progress_bar(rank):
    ddp.init()
    print("\r 50%|#####     |", end="", file=sys.stderr, flush=True)
    dist.recv(torch.ones(1), 1 - rank)


def is_stopped_while_it_starts(rank):
    emit("ready")
    if HOW == "new_group":
        ddp.init()
        rank and dist.new_group()
        idle()
    dist.init_process_group("gloo", world_size=3)


def trains_for_real(rank):
    """With evaluation, saves and compilation."""
    import reported

    if HOW == "Trainer":
        options = {"eval_strategy": "epoch", "save_strategy": "epoch", "torch_compile": True}
        return reported.trainer(dataloader_num_workers=1, **options).train()
    import torch.distributed.checkpoint as dcp

    model = reported.sharded_model()
    optimizer, loss = torch.optim.Adam(model.parameters()), torch.compile(lambda x: x.sin().sum())
    for epoch in range(2):
        loss(model(torch.ones(4))).backward()
        optimizer.step()
        with torch.no_grad():
            dist.all_reduce(model(torch.ones(4)))
        dcp.save(model.state_dict(), checkpoint_id=f"epoch{epoch}")
    return None
