"""Runs a workload under any launcher.

main.py MODULE.FUNCTION                        as one rank of a command-line launcher
main.py MODULE.FUNCTION ENTRY NPROCS OPTIONS   as the caller of start, run or torch's launcher
"""

import importlib
import json
import os
import re
import signal
import sys

import events


def work(rank, name, variables):
    signal.alarm(events.LIFE)
    events.rank = rank
    os.environ.update(variables, RANK=str(rank))
    os.environ.setdefault("LOCAL_RANK", str(rank))
    module, function = name.split(".")
    events.emit("began")
    if module == "plain" and os.environ.get("JOB_IN_A_GROUP"):  # as a rank below a wrapper must be
        importlib.import_module("ddp").init()
    getattr(importlib.import_module(module), function)(rank)
    events.emit("returned")


def call(name, entry, nprocs, options):
    signal.alarm(events.LIFE)
    os.environ["OMP_NUM_THREADS"] = "1"
    variables = {
        "WORLD_SIZE": nprocs,
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": os.environ["JOB_PORT"],
    }
    module, function = {
        "start": ("nccl_spawn", "start"),
        "run": ("nccl_spawn", "run"),
        "mp": ("torch.multiprocessing", "start_processes"),
    }[entry]
    if '"fork"' in options and not name.startswith("plain"):
        importlib.import_module(name.split(".")[0])  # as a script's own imports would be
    if re.match(r"ddp\..*(raises|segfaults|unmatched)|saves\.async", name):
        importlib.import_module("torch")  # else start() imports it to raise, as part of the stop
    launch = getattr(importlib.import_module(module), function)
    try:
        launch(
            work, (name, {} if entry == "run" else variables), int(nprocs), **json.loads(options)
        )
    except Exception as error:
        facts = {
            key: getattr(error, key, None) for key in ("error_index", "error_pid", "exit_code")
        }
        events.emit("error", kind=type(error).__name__, text=str(error)[-6000:], **facts)
        sys.exit(1)


if __name__ == "__main__":
    if len(sys.argv) == 2:
        work(int(os.environ["RANK"]), sys.argv[1], {})
    else:
        call(*sys.argv[1:])
