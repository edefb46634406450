"""What a node brings to the rendezvous, and on which of it the nodes must agree."""

from collections.abc import Mapping
from typing import NamedTuple

from .._report import wording

VERSION = 12  # of all that nodes say to each other


class Meeting(NamedTuple):
    """Where and how the nodes find each other."""

    backend: str
    host: str | None  # None: ours to choose
    port: int  # 0: ours to choose
    run_id: str
    min_nodes: int
    max_nodes: int
    node_rank: int
    local_address: str | None
    options: dict[str, str]
    interval: float


def common_terms(meeting: Meeting, max_restarts: int, hang_timeout: float | None) -> dict[str, str]:
    """Each by the name under which a user can change it."""
    least, most = meeting.min_nodes, meeting.max_nodes
    return {
        "the version of nccl_spawn's protocol": str(VERSION),
        "--nnodes": str(most) if least == most else f"{least}:{most}",
        "--max-restarts": str(max_restarts),
        "--hang-timeout": f"{hang_timeout:g}" if hang_timeout else "not set",
        "--rdzv-id": meeting.run_id,
    }


class Arrival(NamedTuple):
    """One launcher at one round of the rendezvous."""

    host: str
    node: int
    terms: Mapping[str, str]
    nprocs: int
    role: str
    restarts: int
    log: str = ""  # the same for those that write to one


def disagreement(first: Arrival, second: Arrival) -> str | None:
    for name, value in first.terms.items():
        if (other := second.terms.get(name)) != value:
            text = f"{name} is {value} on {first.host} but {other} on {second.host}"
            return wording.printable(f"{text}. Give every node the same")
    return None


def duplicate(first: Arrival, second: Arrival) -> str:
    text = f"two launchers have --node-rank {first.node}, on {first.host} and on {second.host}"
    return wording.printable(f"{text}. Give each node its own")
