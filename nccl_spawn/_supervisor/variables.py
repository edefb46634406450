"""The variables that torchrun gives a rank, and the port behind them."""

import os
import socket
from collections.abc import Mapping
from typing import NamedTuple

from .._protocol.messages import Spec
from .._system.errors import UsageError

LOOPBACK = "127.0.0.1"


class Task(NamedTuple):
    """A launcher's place among several on one machine, each of which has one rank."""

    number: int
    tasks: int  # on its machine
    node: int
    nodes: int
    has_own_gpu: bool = False  # and sees no other


class World(NamedTuple):
    """This node's place in one attempt."""

    address: str
    port: int
    nprocs: int
    size: int
    run_id: str
    first_rank: int = 0
    node: int = 0
    nodes: int = 1
    role: str = "default"
    role_first_rank: int = 0
    role_size: int | None = None
    restarts: int = 0
    max_restarts: int = 0
    agent_store: bool = False  # a supervisor hosts the store, not rank 0
    private: bool = False  # we chose the address, so the store is for this machine only
    task: Task | None = None
    is_sruns: bool = False  # each rank is one of its tasks


def defaults(nprocs: int, environment: Mapping[str, str]) -> dict[str, str]:
    """What torchrun sets unless the user has. These must be in place before torch is imported."""
    wanted = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if nprocs > 1:
        wanted["OMP_NUM_THREADS"] = "1"
    return {name: value for name, value in wanted.items() if name not in environment}


def place(spec: Spec, world: World) -> Spec:
    rank = world.first_rank + spec.local_rank
    variables = {
        "RANK": rank,
        "LOCAL_RANK": spec.local_rank,
        "WORLD_SIZE": world.size,
        "LOCAL_WORLD_SIZE": world.nprocs,
        "GROUP_RANK": world.node,
        "GROUP_WORLD_SIZE": world.nodes,
        "ROLE_NAME": world.role,
        "ROLE_RANK": world.role_first_rank + spec.local_rank,
        "ROLE_WORLD_SIZE": world.role_size or world.size,
        "MASTER_ADDR": world.address,
        "MASTER_PORT": world.port,
        "TORCHELASTIC_RUN_ID": world.run_id,
        "TORCHELASTIC_RESTART_COUNT": world.restarts,
        "TORCHELASTIC_MAX_RESTARTS": world.max_restarts,
        "TORCHELASTIC_USE_AGENT_STORE": world.agent_store,
    }
    if task := world.task:
        variables |= {"LOCAL_RANK": 0 if task.has_own_gpu else task.number, "GROUP_RANK": task.node}
        variables |= {"LOCAL_WORLD_SIZE": task.tasks, "GROUP_WORLD_SIZE": task.nodes}
    if world.is_sruns:  # Lightning would take it for torchrun's, and not requeue
        del variables["TORCHELASTIC_RUN_ID"]
    return spec._replace(
        rank=rank,
        host=os.uname().nodename * (world.nodes > 1),
        environment={**spec.environment, **{name: str(value) for name, value in variables.items()}},
        loopback_port=world.port if world.private else None,
        keep_store=True,
    )


def new_run_id() -> str:
    return os.urandom(8).hex()


def reserve_port(port: int = 0) -> socket.socket:
    """Hold a port until the socket is closed.

    It is bound but does not listen. So the kernel gives the port to no one who asks for a free
    one, yet a store, which sets SO_REUSEADDR too, can still listen on it.
    """
    reservation = socket.socket()
    try:
        reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        reservation.bind(("", port))
    except OSError as error:
        reservation.close()
        raise UsageError(
            f"cannot use port {port}: {error.strerror}. Choose another, or leave it out on one "
            "node to get a free one"
        ) from None
    return reservation
