"""The functions that a rank can call."""

import sys
from contextlib import suppress

from .._protocol import settings
from . import current

if sys.platform == "linux":
    from .._protocol.messages import Cooperates
    from .._system.pristine import thread
    from .groups import communicators, teardown


def should_stop() -> bool:
    """Whether the job is stopping. It turns true at the same call on every rank.

    Call it once per step on every rank. From its first call, a stop signal no longer raises in
    this rank, so that the ranks can leave the loop together and still use collectives to save.
    SIGUSR1 and SIGUSR2 then stop the job too, unless the script handles them.
    Outside nccl_spawn it returns False.
    """
    rank = current.rank
    if rank is None:
        return False
    if not rank.cooperates:
        rank.cooperates = True
        rank.send(Cooperates())
        if thread.get_ident() == rank.main_thread:
            from .patches import signal_handlers

            signal_handlers.take_warnings()
    rank.is_cut_short = _is_last_call(rank)
    return rank.is_cut_short


def _is_last_call(rank: current.CurrentRank) -> bool:
    connection = rank.connection
    if not connection.detached:
        with suppress(OSError):
            return connection.steps.is_last_call(rank.spec.local_rank, lambda: connection.orphaned)
    # The script has closed our descriptors, so each rank has only its own signal to go by.
    return rank.pending.has_stopped or connection.orphaned


def aborted() -> bool:
    """Whether this rank's work was aborted or cut, so that its last step is incomplete."""
    if rank := current.rank:
        rank.marks.catch_up()
    return sys.platform == "linux" and communicators.aborted


def shutdown() -> None:
    """End every process group of this process, whoever still holds a reference to one.

    It returns within `shutdown_timeout`, is safe to call twice or with no group, and works under
    any launcher. Ranks of nccl_spawn do the same by themselves when they end.
    """
    if sys.platform == "linux":
        rank = current.rank
        teardown.shutdown((rank.spec if rank else settings.resolve()).shutdown_timeout)
    elif (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()
