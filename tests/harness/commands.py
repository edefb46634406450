"""Where things are, and the commands that start a workload."""

import json
import os
import socket
import sys
from collections import deque
from contextlib import suppress
from pathlib import Path

TESTS = Path(__file__).parent.parent
ROOT = TESTS.parent
WORKLOADS = sorted(TESTS.glob("**/workloads"))  # each job can import from all of these
CLI = [sys.executable, "-m", "nccl_spawn"]
JOBS = [sys.executable, "-c", "from nccl_spawn._jobs.command import main; main()"]
TORCHRUN = [sys.executable, "-m", "torch.distributed.run"]
ENTRIES = ["cli", "start"]
WRAPPED = ["shell", "wrap"]  # each rank below a shell, and --wrap torchrun


def workload_file(module):
    [path] = [path for folder in WORKLOADS for path in folder.glob(f"{module}.py")]
    return path


MAIN = workload_file("main")


_claims = deque()  # on the latest ports, far more than a process has jobs at once


def free_port():
    """A port below those that the kernel hands out.

    Its job binds it only later, so a socket with its name keeps parallel runs from picking it.
    """
    if len(_claims) > 200:
        _claims.popleft().close()
    _claims.append(claim := socket.socket(socket.AF_UNIX))
    while True:
        port = 10000 + int.from_bytes(os.urandom(2), "big") % 19000
        with suppress(OSError), socket.create_server(("", port)):
            claim.bind(f"\0nccl-spawn-test-port-{port}")
            return port


def command(entry, workload, nprocs=2, flags=(), options=None):
    """The command that runs a workload, named as "module.function"."""
    script = [str(MAIN), workload]
    if entry in ("cli", "torchrun"):
        launcher = CLI if entry == "cli" else TORCHRUN
        return [*launcher, f"--nproc-per-node={nprocs}", *flags, *script]
    if entry == "shell":
        shell = ["--no-python", "sh", "-c", '"$@"; exit $?', "sh", sys.executable]
        return [*CLI, f"--nproc-per-node={nprocs}", *flags, *shell, *script]
    if entry == "wrap":
        inner = command("torchrun", workload, nprocs, [f"--master-port={free_port()}"])
        return [*CLI, *flags, "--wrap", *inner]
    return [sys.executable, *script, entry, str(nprocs), json.dumps(options or {})]


def meeting(backend, node, host, port, nodes=2):
    if backend == "static":
        return [
            f"--nnodes={nodes}",
            f"--node-rank={node}",
            f"--master-addr={host}",
            f"--master-port={port}",
        ]
    options = f"is_host={int(node == 0)},last_call_timeout=1,keep_alive_interval=1"
    return [
        f"--nnodes={nodes}",
        "--rdzv-backend=c10d",
        f"--rdzv-endpoint={host}:{port}",
        "--rdzv-id=j",
        f"--rdzv-conf={options}",
    ]
