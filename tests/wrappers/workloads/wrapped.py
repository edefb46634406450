"""Workloads for ranks that a wrapper or another launcher has started."""

import asyncio
import atexit
import os
import signal
import subprocess
import sys
import time

import torch
import torch.distributed as dist

import nccl_spawn

import ddp
import events
import plain
from events import emit, idle

HOW = os.environ.get("JOB_HOW", "")


def cooperates(rank):
    with ddp.group():
        loader, step = ddp.batches(), 0
        while not nccl_spawn.should_stop():
            ddp.total()
            step += 1
            step == 5 and emit("ready")
        for _ in range(20):
            next(loader)
        emit("saved", step=step, total=ddp.total())


def cooperates_alone(rank):
    """With no collective, by which rank 0 would learn of rank 1's end."""
    ddp.init()
    nccl_spawn.should_stop()
    emit("ready")
    while not nccl_spawn.should_stop():
        if rank == 1 and os.path.exists(os.environ["JOB_EVENTS"] + ".gate"):
            plain.boom()
        time.sleep(0.01)


def counts_signals(rank):
    """It saves after the first, and tells how many came meanwhile."""
    signals = []
    for signum in (signal.SIGINT, signal.SIGTERM):
        signal.signal(signum, lambda signum, frame: signals.append(signum))
    ddp.init()
    emit("ready")
    events.wait(lambda: signals)
    for _ in range(int(float(os.environ.get("JOB_WRITE_TAKES", 1)) * 100)):
        time.sleep(0.01)
    emit("saved", total=ddp.total(), signals=len(signals))


def saves_on_ctrl_c(rank):
    ddp.init()
    try:
        emit("ready")
        idle()
    except KeyboardInterrupt:
        for _ in range(100):
            time.sleep(0.01)
        emit("saved")


def outlives_ctrl_c(rank):
    """As under `timeout -s INT`, it goes on to something else."""
    if HOW != "with no handler":
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())
    ddp.init()
    try:
        emit("ready")
        idle()
    except KeyboardInterrupt:
        pass
    if HOW == "in a new group":
        dist.destroy_process_group()
        dist.init_process_group("gloo", f"file://{os.getcwd()}/store", rank=rank, world_size=2)
    try:
        emit("went on")
        events.gate()
        if HOW == "deadlocks":
            emit("asked", should_stop=nccl_spawn.should_stop())
            dist.recv(ddp.one(), src=1 - rank)
        {"raises": plain.boom, "segfault": plain.segfault}[HOW]() if rank else ddp.total()
    finally:
        emit("saved")


def ends(rank):
    """Rank 1 ends as it is told to. Rank 0 saves a second after that rank's wrapper has gone."""
    ddp.init()
    atexit.register(emit, "at exit")
    emit("ready", wrapper=os.getppid())
    events.wait_for("ready", 2)
    if HOW == "waits":
        return idle()
    if rank == 0:
        [other] = (each["wrapper"] for each in events.read("ready") if each["rank"])
        events.wait(lambda: not os.path.exists(f"/proc/{other}"))
        events.wait(bool, 1)
        return emit("saved")
    if HOW.startswith("exit(5)"):
        try:
            sys.exit(5)
        except SystemExit:
            if "replaced" in HOW:
                raise SystemExit(0) from None
            return None
    ways = {"raises": plain.boom, "exit(3)": lambda: sys.exit(3), "segfault": plain.segfault}
    ways |= {"_exit(3)": lambda: os._exit(3), "_exit(0)": lambda: os._exit(0), "returns": bool}
    ways["killed"] = lambda: signal.raise_signal(signal.SIGKILL)
    return ways[HOW]()


def fails_at_first(rank):
    events.read("failed") and events.wait_for("began", 4)  # and the first store is gone
    with ddp.group():
        if rank == 1 and not events.read("failed"):
            emit("failed")
            plain.boom()
        ddp.total()
        emit("ready")
        if HOW == "then deadlocks":
            dist.recv(torch.zeros(1), src=1 - rank)


def has_a_private_group(rank):
    """So has its child, which fails."""
    code = "import torch.distributed as d, sys; "
    code += "d.init_process_group('gloo', store=d.HashStore(), rank=0, world_size=1); "
    code += "sys.exit(7 + ('nccl_spawn._rank.life' in sys.modules and "
    code += "bool(sys.modules['nccl_spawn._rank.current'].rank)))"
    emit("child", status=subprocess.run([sys.executable, "-c", code]).returncode)


def has_its_own_event_loop(rank):
    async def main():
        stopped = asyncio.Event()
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, stopped.set)
        ddp.init()
        emit("ready")
        await stopped.wait()
        emit("saved")

    asyncio.run(main())


def is_killed_in_its_save(rank):
    """By its launcher, which then starts it again."""
    ddp.init()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] != "0":
        with open("checkpoint") as file:
            return emit("loaded", text=file.read())
    if rank == 1:
        events.wait_for("ready", 1)
        os._exit(3)
    with open("checkpoint", "w") as file:
        file.write("old")
    try:
        emit("ready")
        idle()
    finally:
        with open("checkpoint", "w") as file:
            signal.raise_signal(signal.SIGKILL)
