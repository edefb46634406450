"""Refuses to save a model whose parts, on several ranks, are of two steps.

A signal can reach one rank just before optimizer.step() and another just after it.
"""

import gc
import sys
from functools import cache

from ..._system.pristine import thread, time
from .. import failures
from ..current import CurrentRank
from . import tensors
from .wrong_values import Refused

_APART = "the stop has found the ranks on either side of an optimizer.step(), so it would mix two"
_PATIENCE = 2.0  # a peer that has said nothing by then asks for itself, before its own part
_FSDP1 = {"_is_flat_param", "_fsdp_flattened"}


def check(rank: CurrentRank, state: object, is_collective: bool = False) -> None:
    """A save at a line of the script's own choice is left alone, as is one that began earlier."""
    is_an_echo = rank.stopping and failures.is_communication(sys.exc_info()[1])
    if not (rank.pending.has_interrupted or is_an_echo) or thread.get_ident() != rank.main_thread:
        return
    if not is_collective and not (_has_shards() and any(True for _ in tensors.within(state))):
        return
    deadline, connection = time.monotonic() + _PATIENCE, rank.connection
    while rank.are_level is None and time.monotonic() < deadline:
        if connection.orphaned or connection.detached or rank.pending.is_late:
            break
        time.sleep(0.005)
    if rank.are_level is False:
        raise Refused(f"not saved: {_APART}")


@cache
def _has_shards() -> bool:
    if not {"torch.distributed.tensor", "torch.distributed.fsdp"} & sys.modules.keys():
        return False
    kind = sys.modules["torch.optim.optimizer"].Optimizer
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), kind)]
    groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
    weights = (each for group in groups for each in group["params"])
    return any(type(each).__name__ == "DTensor" or _FSDP1 & vars(each).keys() for each in weights)
