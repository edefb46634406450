"""Notes which sockets each new group opens, since Gloo does not say, and reports the first."""

from functools import wraps
from typing import Any

from ..._protocol.messages import Joined
from ..._system import descriptors
from .. import current
from ..groups import communicators, sockets
from . import error_handling, gpu_reads, native_messages, other_aborts


def install(c10d: Any) -> None:
    make = c10d._new_process_group_helper
    if hasattr(make, "__wrapped__"):
        return

    @wraps(make)
    def make_and_note(*args: Any, **kwargs: Any) -> Any:
        if (rank := current.rank) is None:
            return make(*args, **kwargs)
        is_first = not communicators.is_live(None)
        if is_first and not rank.stopping:
            rank.pending.on_recovery()
            rank.marks.on_recovery()
            gpu_reads.uninstall()
        error_handling.choose(c10d, str(args[3] if len(args) > 3 else kwargs.get("backend")))
        before = descriptors.listed()
        made = make(*args, **kwargs)
        if name := c10d._world.pg_names.get(made[0]):
            sockets.note_group(str(name), descriptors.listed() - before)
            other_aborts.install_for_group(made[0])
        if is_first:
            native_messages.install()
            rank.send(Joined())
        return made

    c10d._new_process_group_helper = make_and_note
