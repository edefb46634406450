"""Takes the nodes from a scheduler's variables, where no flag describes them."""

import os
import re
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

from .._protocol import settings
from .._supervisor.variables import LOOPBACK, Task
from .._system.errors import UsageError

_INTERACTIVE = 0xFFFFFFF0  # from here on, a step's id is that of salloc's shell or the like
# Below the ports that Linux hands out. The prime and the stride keep near jobs and steps apart.
_FIRST_PORT, _PORTS, _STRIDE = 20_000, 8_999, 97
_ONE_JOB = ("standalone", "wrap", "node_rank", "rdzv_backend", "rdzv_endpoint")


class Cluster(NamedTuple):
    name: str
    launchers: int
    number: int  # ours among them
    host: str  # of the first
    port: int
    run_id: str
    gpus: int  # for each launcher
    task: Task | None = None  # if several share a node


def _text(name: str) -> str:
    if not (text := os.environ.get(name, "").strip()):
        raise UsageError(f"{name} is not set, although the scheduler's other variables are")
    return text


def _number(name: str, default: int | None = None) -> int:
    if default is not None and not os.environ.get(name):
        return default
    if not (text := _text(name)).isdecimal() or len(text) > 12:
        raise UsageError(f"{name} must be a whole number, not {settings.shown(text)}")
    return int(text)


def is_in_a_step() -> bool:
    """Whether srun has started us once for each task. With --pty only one task has the shell."""
    is_srun = "SLURM_STEP_NODELIST" in os.environ and "SLURM_PTY_PORT" not in os.environ
    return is_srun and _number("SLURM_STEP_ID") < _INTERACTIVE


def tasks() -> int:
    return _number("SLURM_STEP_NUM_TASKS")


def _slurm() -> Cluster:
    job, step = _number("SLURM_JOB_ID"), _number("SLURM_STEP_ID")
    nodes, node = _number("SLURM_STEP_NUM_NODES"), _number("SLURM_NODEID")
    gpus = _number("SLURM_GPUS_ON_NODE", 0)
    if visible := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpus = min(gpus, len(visible.split(",")))
    # Such as "rack[0-3]_n[01,05],m7".
    first = re.sub(r"\[(\d+)[^]]*]", r"\1", _text("SLURM_STEP_NODELIST")).partition(",")[0]
    reserved = re.match(r"\d+", os.environ.get("SLURM_STEP_RESV_PORTS", ""))
    port = int(reserved[0]) if reserved else _FIRST_PORT + (job * _STRIDE + step) % _PORTS
    host = first if nodes > 1 else LOOPBACK
    cluster = Cluster(f"SLURM step {job}.{step}", nodes, node, host, port, f"{job}.{step}", gpus)
    if tasks() == nodes:
        return cluster
    task = Task(_number("SLURM_LOCALID"), _tasks_on(node), node, nodes, has_own_gpu=gpus == 1)
    return cluster._replace(launchers=tasks(), number=_number("SLURM_PROCID"), gpus=0, task=task)


def _tasks_on(node: int) -> int:
    """The list reads "2(x3),1": three nodes of two, and then one of one."""
    name, passed = "SLURM_STEP_TASKS_PER_NODE", 0
    for count, times in re.findall(r"(\d{1,9})(?:\(x(\d{1,9})\))?", _text(name)):
        if node < (passed := passed + int(times or 1)):
            return int(count)
    raise UsageError(f"{name} has no node {node}: {settings.shown(_text(name))}")


def _skypilot() -> Cluster:
    hosts, number = _text("SKYPILOT_NODE_IPS").split(), _number("SKYPILOT_NODE_RANK")
    gpus = _number("SKYPILOT_NUM_GPUS_PER_NODE", 0)
    run_id = os.environ.get("SKYPILOT_TASK_ID", "")
    return Cluster("SkyPilot", len(hosts), number, hosts[0], 29500, run_id, gpus)


def _sagemaker() -> Cluster:
    hosts, own = re.findall(r'"([^"]+)"', _text("SM_HOSTS")), _text("SM_CURRENT_HOST")
    if own not in hosts:
        raise UsageError(f"SM_HOSTS does not list SM_CURRENT_HOST, {settings.shown(own)}")
    gpus = _number("SM_NUM_GPUS", 0)
    return Cluster("SageMaker", len(hosts), hosts.index(own), hosts[0], 7777, "", gpus)


# The first that applies. Kubeflow sets torchrun's own variables.
_SCHEDULERS: list[tuple[Callable[[], bool], Callable[[], Cluster]]] = [
    (lambda: "SKYPILOT_NODE_IPS" in os.environ, _skypilot),  # which can itself run on SLURM
    (is_in_a_step, _slurm),
    (lambda: "SM_CURRENT_HOST" in os.environ, _sagemaker),
]


def fill_in(flags: Namespace) -> Cluster | None:
    """Set the flags that were not given. A job that a rank starts is one of its own."""
    if any(getattr(flags, name) for name in _ONE_JOB) or "TORCHELASTIC_MAX_RESTARTS" in os.environ:
        return None
    cluster = next((read() for applies, read in _SCHEDULERS if applies()), None)
    if cluster is None:
        return None
    task, nodes = cluster.task, cluster.task.nodes if cluster.task else cluster.launchers
    if flags.nnodes and (nodes == 1 or flags.nnodes.strip() != str(nodes)):
        return None
    if task and flags.nproc_per_node not in (None, "1", str(task.tasks)):
        raise UsageError(
            f"srun has started {task.tasks} tasks here, each of which is one rank, but "
            f"--nproc-per-node is {flags.nproc_per_node}. Leave it out, or ask for one task on "
            "each node; for independent tasks add --standalone"
        )
    flags.nproc_per_node = "1" if task else flags.nproc_per_node or str(cluster.gpus or 1)
    if cluster.launchers > 1:
        flags.nnodes, flags.node_rank = str(cluster.launchers), str(cluster.number)
        flags.master_addr = flags.master_addr or cluster.host
        flags.master_port = flags.master_port or str(cluster.port)
        flags.rdzv_id = flags.rdzv_id or cluster.run_id
    return cluster


def choice(cluster: Cluster, nprocs: int, address: str) -> str:
    task = cluster.task
    nodes = task.nodes if task else cluster.launchers
    where = "one node" if nodes == 1 else f"{nodes} nodes"
    ranks = f"{nprocs} rank{'s' * (nprocs > 1)}{' on this one' * (nodes > 1)}"
    ranks = f"a rank for each of {cluster.launchers} tasks" if task else ranks
    meeting = f", meeting at {address}" * (cluster.launchers > 1)
    return f"{cluster.name}: {where}, with {ranks}{meeting}"
