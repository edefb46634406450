"""What the scripts of soak_hangs.py are made of. As a program, it runs each of them as a job."""

import ctypes
import json
import os
import pdb
import runpy
import signal
import subprocess
import sys
import threading
import time
from contextlib import suppress
from itertools import combinations

import torch
import torch.distributed as dist

import nccl_spawn

import ddp
import events
import hangs
import slow_kernels  # noqa: F401  for the scripts

LONG = hangs.LONG
rank, works, kept = dist.get_rank, [], []


def fresh(count):
    """Made beforehand, since a copy to the GPU would wait for the stream."""
    return kept.pop()[:count]


def each_of(count):
    return [fresh(1) for _ in range(count)]


def read():
    kept[0].tolist()


def prepare(members):
    ddp.init()
    kept.extend(hangs.ones(5) for _ in range(100))
    groups = [None, *map(dist.new_group, members[1:])]
    for group, ranks in zip(groups, members, strict=True):
        if rank() in ranks:
            ddp.total(group)
    for pair in combinations(members[0], 2):
        if rank() in pair:
            hangs.connect(sum(pair) - rank())
    ddp.total()
    return groups


def idle_threads():
    threading.Thread(target=sleeps, args=[events.LIFE], daemon=True).start()


def sleeps(seconds=LONG):
    time.sleep(seconds)


def computes():
    until, tensor = time.monotonic() + LONG, torch.ones(1)
    while time.monotonic() < until:
        tensor.item()


def holds_the_gil():
    ctypes.PyDLL(None).sleep(LONG)


def is_paused():
    subprocess.run(f"kill -STOP $PPID; sleep {LONG}; kill -CONT $PPID", shell=True, check=True)


def is_at_a_prompt():
    with subprocess.Popen(f"sleep {LONG}; echo c", shell=True, stdout=-1, text=True) as user:
        pdb.Pdb(stdin=user.stdout, stdout=sys.stdout).set_trace()
        read()


def thread_rescues():
    group = dist.new_group(backend="gloo")
    if rank() == 0:
        threading.Timer(LONG, dist.send, (torch.ones(1), 1, group)).start()
    if rank() < 2:
        dist.recv(torch.ones(1), 1 - rank(), group)
    if rank() == 1:
        dist.send(torch.ones(1), 0, group)
    ddp.total()


crosses_asynchronously = hangs.crosses_asynchronously


def reduces_slowly():
    os.environ["NCCL_SIM_COLLECTIVE_MS"] = str(1000 * LONG)
    until = time.monotonic() + LONG
    if ddp.BACKEND == "gloo":
        while rank() == 0 and time.monotonic() < until:
            torch.ones(500, 500) @ torch.ones(500, 500)
    ddp.total()
    os.environ["NCCL_SIM_COLLECTIVE_MS"] = "0"


def work(index, path):
    signal.alarm(events.LIFE)
    events.rank = index
    os.environ["RANK"] = str(index)
    runpy.run_path(path)


if __name__ == "__main__":
    torch.set_num_threads(1)
    for path, nprocs in json.loads(sys.argv[1]):
        port = os.environ["JOB_PORT"]
        os.environ.update(WORLD_SIZE=str(nprocs), MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
        options = {"start_method": "fork", "hang_timeout": 40, "report": f"{path[:-3]}.json"}
        with suppress(Exception):  # the report has it
            nccl_spawn.start(work, (path,), nprocs, **options)
