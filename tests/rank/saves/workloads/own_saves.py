"""Workloads that save by their own means, or must not, while the job is being stopped."""

import atexit
import ctypes
import os
import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import torch
import torch.distributed as dist

import nccl_spawn

import ddp
import events
import plain
from events import clean_up, emit, gate, idle
from hangs import tell_when_blocked

HOW = os.environ.get("JOB_HOW", "")
SLOW = float(os.environ.get("JOB_WRITE_TAKES", 5))  # longer than an untaken signal is left


def step_with_rank_one_absent(wait=None):
    """Rank 0 waits in the step's collective, which rank 1 never enters."""
    emit("ready")
    if events.rank == 1:
        gate()
        plain.boom()
    (wait or ddp.total)()


def own_thread_beside_a_step(rank):
    class Saver:
        def run(self):
            emit("writing")
            time.sleep(SLOW * rank)
            dist.barrier(self.group)
            emit("saved")

    with ddp.group():
        saver = Saver()
        saver.group = dist.new_group(backend="gloo")
        thread = threading.Thread(target=saver.run, daemon=True)
        thread.start()
        try:
            step_with_rank_one_absent()
        finally:
            thread.join()


def thread_outlives_its_function(rank):
    """Rank 0's main thread waits for the thread of a rank whose function has ended."""

    def finish():
        time.sleep(SLOW)
        dist.barrier(group)

    signal.signal(signal.SIGTERM, lambda *_: None)
    ddp.init()
    group = dist.new_group()
    emit("ready")
    if rank == 1:
        threading.Thread(target=finish).start()
    else:
        dist.barrier(group)
        emit("saved")


def late_to_the_call(rank):
    """The signal finds rank 0 in a call that rank 1 has yet to make. Then they save together."""
    with ddp.group():
        step, line = ddp.total, "work.wait()"
        if ddp.BACKEND != "gloo":
            barrier = "work.wait()" if torch.__version__ >= "2.15" else "group.barrier("
            line = barrier if HOW == "cleans up" else ".item()"
        if "async" in HOW:
            line = "True).wait()"
        if "DDP" in HOW:
            model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
            step, line = model(torch.ones(2)).sum().backward, "run_backward("
        if rank == 0:
            tell_when_blocked(line)
        try:
            if HOW.startswith("cleans up"):
                try:
                    emit("ready")
                    if rank == 1:
                        idle()
                finally:
                    time.sleep(SLOW * rank)
                    if "async" in HOW:
                        dist.barrier(async_op=True).wait()
                    else:
                        dist.barrier()
            else:
                if rank == 1:
                    signal.signal(signal.SIGINT, lambda *_: None)
                emit("ready")
                if rank == 1:
                    gate()
                    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
                    ctypes.CDLL(None).usleep(int(SLOW * 1e6))  # as a write to a slow disk
                    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
                step()
        finally:
            emit("saved", total=ddp.total(), aborted=nccl_spawn.aborted())


def needs_the_rank_at_the_barrier(rank):
    """Rank 1's clean-up never comes to rank 0's barrier, and cannot go on without rank 0."""
    with ddp.group():
        saves = dist.new_group()
        try:
            if rank == 0:
                tell_when_blocked("work.wait()")
                dist.barrier()
            emit("ready")
            idle()
        finally:
            if HOW == "new group":
                ddp.total(dist.new_group())
            else:
                with ThreadPoolExecutor() as pool:
                    pool.submit(ddp.total, saves).result()
            emit("saved")


def saves_at_exit(rank):
    """Rank 1 is the slower. Rank 0 may be in its exit handler before the signal comes."""

    def save():
        time.sleep(SLOW * rank)
        try:
            ddp.total()
        finally:
            emit("saved", total=ddp.total(), aborted=nccl_spawn.aborted())

    ddp.init()
    atexit.register(save)
    if HOW == "own exit":
        signal.signal(signal.SIGINT, lambda *_: sys.exit(3))
    if HOW == "one has returned" and rank == 0:
        tell_when_blocked("work.wait()")
        emit("ready")
    else:
        plain.waits_bare()


def deadlocks_at_exit(rank):
    ddp.init()
    atexit.register(lambda: dist.recv(torch.zeros(1), src=1 - rank))
    if rank == 0:
        tell_when_blocked("dist.recv(")
    else:
        plain.waits_bare()


def saves_through_the_store(rank):
    ddp.init()
    store = dist.distributed_c10d._get_default_store()
    try:
        plain.waits_bare()
    finally:
        if rank == 0:
            store.set("step", "7")
        time.sleep(SLOW * rank)
        emit("saved", step=int(store.get("step")))


def fails_before_a_new_group(rank):
    signal.signal(signal.SIGTERM, lambda *_: None)
    with ddp.group():
        if rank == 0:
            plain.boom()
        dist.new_group()


def misses_a_nudge(rank):
    """Rank 0 sleeps through one nudge, as when that lands just before the sleep begins."""
    from nccl_spawn._rank import current
    from nccl_spawn._system.signals import NUDGE

    signal.signal(signal.SIGTERM, lambda *_: None)
    ddp.init()
    signal.pthread_sigmask(signal.SIG_BLOCK, [NUDGE])
    emit("ready")
    if rank == 1:
        gate()
        plain.segfault()
    signal.sigtimedwait([NUDGE], events.LIFE)
    events.wait(lambda: current.rank.stopping)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [NUDGE])
    time.sleep(3)
    emit("woke", aborted=nccl_spawn.aborted())


def saves_until_late_in_the_grace(rank):
    """Rank 0 writes for most of the grace, while rank 1 waits for it."""
    with ddp.group():
        nccl_spawn.should_stop()
        emit("ready")
        while not nccl_spawn.should_stop():
            time.sleep(0.01)
        time.sleep(SLOW * (rank == 0))
        emit("saved", total=ddp.total())


def saves_on_ctrl_c_after_its_peer_has_left(rank):
    with ddp.group():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        loss = model(torch.ones(2)).sum()
        try:
            step_with_rank_one_absent(loss.backward if HOW == "backward" else None)
        except KeyboardInterrupt:
            emit("saved")


def compute():
    """Burn the CPU in a call that no signal interrupts, as in a long backward."""
    libc, lock, worker = ctypes.CDLL(None), ctypes.create_string_buffer(8), ctypes.c_ulong()
    libc.pthread_spin_init(lock, 0), libc.pthread_spin_lock(lock)
    threading.Timer(SLOW, libc.pthread_spin_unlock, [lock]).start()
    emit("ready")
    if HOW == "native thread":
        libc.pthread_create(ctypes.byref(worker), None, libc.pthread_spin_lock, lock)
        libc.pthread_join(worker, None)
    else:
        libc.pthread_spin_lock(lock)


def computes_while_its_peer_waits(rank):
    with ddp.group():
        try:
            if rank == 0:
                compute()
            else:
                emit("ready")
                ddp.total()
        except KeyboardInterrupt:
            emit("saved", total=ddp.total() if rank == 0 else 2)


def computes_alone(rank):
    with clean_up():
        compute()


def deadlocks_beside_a_busy_thread(rank):
    def spin():
        events.wait(lambda: sys._current_frames()[main].f_code.co_name in ("recv", "wait"))
        emit("ready")
        until = time.monotonic() + events.LIFE
        while time.monotonic() < until:
            pass

    with ddp.group():
        main = threading.get_ident()
        threading.Thread(target=spin, daemon=True).start()
        dist.recv(ddp.one(), 1 - rank)


def save_if_trusted(tensor):
    value = tensor.item()
    if not nccl_spawn.aborted():
        emit("saved", value=value)


def neighbours(rank):
    """Rank 0 is absent, rank 1 is stuck, and rank 2, next in the ring, does as JOB_HOW says."""
    signal.signal(signal.SIGTERM, lambda *_: None)
    with clean_up():
        ddp.init()
        good = ddp.queue()
        torch.save(good, os.devnull)
        emit("ready")
        if rank == 0:
            gate()
            if "fails" in HOW:
                os._exit(3)
            idle() if "orphans" in HOW else events.wait_for("finally", 2)
        elif rank == 1:
            aborting_rank()
        else:
            next_rank(good)


def aborting_rank():
    tensor = ddp.queue()
    if "raises" in HOW or "shuts down" in HOW:
        gate()
    if "shuts down" in HOW:
        return nccl_spawn.shutdown()
    try:
        plain.boom() if "raises" in HOW else save_if_trusted(tensor)
    finally:
        emit("freed")
        dist.destroy_process_group()
        emit("freed")


def next_rank(good):
    if "idle" in HOW or "later" in HOW:
        events.wait_for("freed", 2)
    if "just in time" in HOW:
        gate()
        time.sleep(0.9)
    if "idle" in HOW:
        return save_if_trusted(good)
    try:
        tensor = ddp.queue()
        if "GIL" in HOW:
            torch.save(tensor, os.devnull)
        emit("saved", value=tensor.item())  # as a script that has never heard of us would
    finally:
        emit("asked", aborted=nccl_spawn.aborted())


def holds_the_gil_with_good_tensors(rank):
    if rank != 2:
        return neighbours(rank)
    signal.signal(signal.SIGTERM, lambda *_: None)
    ddp.init()
    good = ddp.queue()
    good.item()
    emit("ready")
    gate()
    until = time.monotonic() + 4
    while time.monotonic() < until:  # C calls alone: no other thread gets a turn in between
        sum(map(ctypes.PyDLL(None).usleep, [100_000] * 40))
    save_if_trusted(good)


def saves_in_except(rank):
    """Rank 0's tensor is behind a collective that rank 1 never enters."""
    ddp.init()
    metrics = dist.new_group(backend="gloo")
    tensor = ddp.queue() if rank == 0 else ddp.one()
    try:
        step_with_rank_one_absent(idle if HOW == "destroys" else lambda: dist.barrier(metrics))
    except (KeyboardInterrupt, RuntimeError):
        if HOW == "destroys":
            dist.destroy_process_group()
        emit("saved", value=tensor.item())
    finally:
        emit("finally")


def saves_a_snapshot(rank):
    """Rank 0 has a collective queued, but writes what it had copied before."""
    with ddp.group():
        try:
            tensor = ddp.queue() if rank < 2 else None
            emit("ready")
            tensor.item() if rank == 1 else idle()
        except KeyboardInterrupt:
            time.sleep(SLOW * (rank == 0))
            emit("saved")


def destroys_a_stuck_subgroup(rank):
    with ddp.group():
        ddp.total(group := dist.new_group())
        emit("ready")
        if rank == 1:
            idle()
        try:
            gate()
            ddp.queue(group)
            signal.raise_signal(signal.SIGTERM)
        finally:
            threading.Timer(0.3, emit, ["destroying"]).start()
            dist.destroy_process_group(group)
