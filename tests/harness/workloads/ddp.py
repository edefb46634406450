"""Workloads on a real process group: Gloo, or what JOB_BACKEND names."""

import atexit
import gc
import os
import random
import signal
import threading
import time
from contextlib import contextmanager, suppress
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import nccl_spawn

import events
import plain
from events import clean_up, emit, gate, idle

BACKEND = os.environ.get("JOB_BACKEND", "gloo")
kept = []


def take_a_gpu():
    gpus = torch.cuda.device_count()
    torch.cuda.set_device(events.rank % gpus)
    if "LOCAL_RANK" in os.environ:  # torch 2.16 binds a group to that GPU, and our nodes share them
        os.environ["LOCAL_RANK"] = str(events.rank)
    if gpus < int(os.environ["WORLD_SIZE"]):  # NCCL refuses two ranks on one GPU of one host
        os.environ.update(NCCL_HOSTID=f"host{events.rank}", NCCL_NET="Socket")
    if size := int(os.environ.get("JOB_ALLOCATE", 0)):
        kept.append(torch.empty(size, dtype=torch.uint8, device="cuda"))


def init(**options):
    if BACKEND != "gloo":
        take_a_gpu()
    dist.init_process_group(BACKEND, **options)
    assert total() == dist.get_world_size()


def one():
    return torch.ones(1) if BACKEND == "gloo" else torch.ones(1).cuda()


def queue(group=None):
    dist.all_reduce(tensor := one(), group=group)
    return tensor


def total(group=None):
    return queue(group).item()


@contextmanager
def group():
    """The usual shape of a script."""
    with clean_up():
        init()
        try:
            yield
        finally:
            dist.destroy_process_group()


def batches():
    return iter(DataLoader(range(10**7), num_workers=2, multiprocessing_context="fork"))


def reduces_once(rank):
    init()
    dist.destroy_process_group()


def waits(rank):
    with group():
        emit("ready")
        gate()
        total()


def trains(rank):
    gc.collect()  # after torch's import one is nearly due, and would fall into a stop by chance
    with group():
        for step, _ in enumerate(batches()):
            dist.all_reduce(torch.ones(100_000))
            if step == 5:
                emit("ready")


def trains_with_children(rank):
    plain.start_children()
    trains(rank)


def deadlocks(rank):
    with group():
        emit("ready")
        dist.recv(torch.zeros(1), src=1 - rank)


def waits_for_absent_rank(rank):
    with clean_up():
        if rank == 1:
            plain.waits_bare()
        threading.Timer(0.5, emit, ["ready"]).start()
        init()


def saves_on_sigterm(rank):
    signals = []
    signal.signal(signal.SIGTERM, lambda signum, frame: signals.append(signum))
    with group():
        loader = batches()
        next(loader), next(loader)
        emit("ready")
        while not signals:
            time.sleep(0.01)
        for _ in range(50):
            next(loader)
        time.sleep(4 if rank == 0 else 0)
        emit("saved", total=total(), signals=len(signals))


def _fails_beside_blocked_peer(rank, fail):
    with group():
        emit("ready")
        if rank == 1:
            gate()
            fail()
        total()


def raises(rank):
    _fails_beside_blocked_peer(rank, plain.boom)


def raises_with_children(rank):
    plain.start_children()
    raises(rank)


def segfaults(rank):
    _fails_beside_blocked_peer(rank, plain.segfault)


def raises_and_lingers(rank):
    init()
    try:
        total()
        if rank == 2:
            plain.boom()
        total()
    finally:
        dist.destroy_process_group()
        if rank == 2:
            time.sleep(float(os.environ.get("JOB_LINGER", 1)))


def skips_a_collective(rank):
    with group():
        for _ in range(40):
            total()
        emit("ready")
        if rank == 1:
            time.sleep(events.LIFE)  # the absent rank
        total()


def steps(rank):
    with group():
        step = 0
        while not nccl_spawn.should_stop():
            time.sleep(random.random() * 0.002 * (rank + 1))
            step += 1
            if step % 5 == 0:  # in between, the ranks drift apart
                total()
            if step == 1:
                emit("ready")
        emit("left", step=step, total=total())


# A normal end


def destroys_on_rank_zero(rank):
    init()
    emit("ready")
    if rank == 0:
        dist.destroy_process_group()


def never_destroys(rank):
    init()
    emit("ready")


def does_honest_work(rank):
    def work():
        time.sleep(6)
        emit("worked")

    init()
    how = os.environ["JOB_WORK"]
    if how == "after its destroy":
        dist.destroy_process_group()
    if how == "thread":
        threading.Thread(target=work).start()
    elif how == "atexit":
        atexit.register(lambda: (rank or work(), emit("reduced", total=total())))
    elif rank == 0:
        work()


def reinitialises(rank):
    how = os.environ["JOB_INIT"]
    port = os.environ["MASTER_PORT" if "ours" in how else "JOB_PORT"]
    os.environ["MASTER_PORT"] = port
    address = f"tcp://127.0.0.1:{port}" if "tcp" in how else "env://"
    world = int(os.environ["WORLD_SIZE"])
    for turn in range(int(os.environ.get("JOB_ROUNDS", 200))):
        size = world - turn % 2 if "resize" in how else world
        first = world - size if turn % 4 == 3 else 0  # then another process is rank 0
        if 0 <= rank - first < size:
            time.sleep(0.02 * (turn % world == rank))
            init(
                init_method=address,
                rank=rank - first,
                world_size=size,
                timeout=timedelta(seconds=15),
            )
            dist.destroy_process_group()
            if turn == 0:
                emit("first round")
    emit("rounds")
    events.wait_for("rounds", world)


def uses_a_destroyed_group(rank):
    init()
    held = dist.group.WORLD
    dist.destroy_process_group()
    held.allreduce([tensor := one()]).wait()
    emit("reduced", total=tensor.item())


def shuts_down(rank):
    def threads():
        names = {}
        for task in os.listdir("/proc/self/task"):
            with suppress(OSError), open(f"/proc/self/task/{task}/comm") as file:  # it may end
                names[task] = file.read()
        return names

    def nccl_threads_have_ended():
        now = threads()  # each group has one at least, which nccl2 does not name
        return len(before.keys() - now) >= 2 and "pt_nccl" not in str(now)

    nccl_spawn.shutdown()
    init()
    held = dist.new_group(), dist.group.WORLD
    total(held[0])
    before = threads()
    dist.destroy_process_group(held[0])
    nccl_spawn.shutdown()
    nccl_spawn.shutdown()
    if BACKEND != "gloo" and events.wait(nccl_threads_have_ended, 10):
        emit("threads ended")
    emit("shut", initialised=dist.is_initialized())
    events.wait_for("shut", 2)
    if BACKEND == "gloo":
        for each in held:
            try:
                each.allreduce([one()]).wait()
            except RuntimeError:
                emit("closed")
    os._exit(0)  # so that what the test sees was done by shutdown() and by nothing after it


def shuts_down_with_stuck_work(rank):
    init()
    if rank == 1:
        kept.append(dist.all_reduce(one(), async_op=True))
        nccl_spawn.shutdown()
        emit("shut")
    events.wait_for("shut")


# NCCL, where a collective is queued and a later read blocks


def stuck(rank, groups=1):
    with group():
        extra = [dist.new_group() for _ in range(groups - 1)]
        for each in extra:
            total(each)
        if rank == 0:
            plain.waits_bare()
        tensors = [one() for _ in range(groups)]
        for each, tensor in zip([None, *extra], tensors, strict=True):
            dist.all_reduce(tensor, group=each)
        emit("ready")
        try:
            emit("read", value=tensors[0].item())
        finally:
            emit("freed", aborted=nccl_spawn.aborted())


def stuck_in_three(rank):
    stuck(rank, groups=3)


def stuck_with_own_handler(rank):
    if rank == 1:
        signal.signal(signal.SIGTERM, lambda signum, frame: emit("saved garbage"))
    stuck(rank)


def stuck_crosswise(rank):
    with group():
        other = dist.new_group()
        total(other)
        tensor = queue(other if rank else None)
        emit("ready")
        emit("read", value=tensor.item())


def unmatched(rank, then=idle):
    with group():
        if rank == 1:
            queue()
        emit("ready")
        then() if rank == 1 else idle()


def unmatched_and_raises(rank):
    unmatched(rank, lambda: (gate(), plain.boom()))


def unmatched_at_exit(rank):
    init()
    if rank == 1:
        kept.append(queue())
    emit("ready")


def unmatched_at_destroy(rank):
    unmatched_at_exit(rank)
    dist.destroy_process_group()


def slow_step(rank):
    with group():
        os.environ["NCCL_SIM_COLLECTIVE_MS"] = "3000"
        tensor = queue()
        emit("ready")
        try:
            tensor.item()
            idle()
        except KeyboardInterrupt:
            emit("read", value=tensor.item(), aborted=nccl_spawn.aborted())
            raise


def saves_behind_stuck_collective(rank):
    with group():
        if rank == 0:
            plain.waits_bare()
        torch.save(one(), os.devnull)
        tensor = queue()
        emit("ready")
        torch.save(tensor, os.devnull)


def stands_still_and_goes_on(rank):
    with group():
        gc.set_threshold(900)
        time.sleep(3)
        deadline = time.monotonic() + 20
        while gc.get_threshold()[0] != 900 and time.monotonic() < deadline:
            time.sleep(0.01)
        emit("went on", in_time=time.monotonic() < deadline)


def leave_garbage():
    """The next collection is nearly due, and will have a tensor to give to the allocator."""
    time.sleep(2.5)  # past the watchdog's first looks, which make lasting objects
    gc.collect()
    cycle = [torch.empty(1, device="cuda")]
    cycle.append(cycle)
    gc.set_threshold(gc.get_count()[0] + 100)


def blocks_behind_a_dead_peer(rank):
    """In a call that does not read from the GPU."""
    with group():
        tensor = one()
        if rank == 1:
            events.wait_for("ready")
            time.sleep(0.5)
            os.kill(os.getpid(), signal.SIGKILL)
        frees = os.environ["JOB_HOW"].startswith("free")
        dist.all_reduce(tensor, async_op=frees)
        if os.environ["JOB_HOW"] == "free beside garbage":
            leave_garbage()
        emit("ready")
        if frees:
            kept.append(torch.empty(2**26, dtype=torch.uint8, device="cuda"))
            kept.clear()
            torch._C._cuda_emptyCache()
        else:
            for _ in range(1000):
                tensor.zero_()
        emit("went on")
