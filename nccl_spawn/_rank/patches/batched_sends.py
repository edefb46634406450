"""Notes the groups whose count of collectives batch_isend_irecv has raised, in torch 2.4 and 2.5.

Healthy stages of a pipeline differ in that count, and would seem to wait for each other.
"""

from functools import wraps
from typing import Any

from ..._protocol.groups import of_backend
from ..groups import communicators


def install(c10d: Any) -> None:
    if communicators.torch_version() not in ((2, 4), (2, 5)):
        return
    check = c10d._check_p2p_op_list  # the batch calls this, also where it was imported by name
    if hasattr(check, "__wrapped__"):
        return
    seen = set()

    @wraps(check)
    def check_and_note(operations: Any) -> None:
        check(operations)
        group = operations[0].group or c10d.GroupMember.WORLD
        if (name := (id(group), c10d._world.pg_names.get(group))) not in seen:
            seen.add(name)
            communicators.miscounted |= of_backend("nccl", communicators.keys(group))

    c10d._check_p2p_op_list = check_and_note
