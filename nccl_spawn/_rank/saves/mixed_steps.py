"""Refuses to save a model whose parts, on several ranks, the stop has mixed up.

A signal can reach one rank just before optimizer.step() and another just after it. Or it can leave
a peer in the step's all_gather, with which the first all_gather of the save is then paired.
"""

import gc
import sys
from functools import cache
from typing import Any

from ..._protocol.messages import Position
from ..._system.pristine import thread, time
from .. import failures
from ..current import CurrentRank
from ..groups import communicators
from ..waits import ledger
from . import tensors
from .wrong_values import Refused

_APART = "on either side of an optimizer.step(), so it would mix two steps"
_SHIFTED = "at different collectives, so those of the save pair up wrongly"
_PATIENCE = 5.0  # a peer that has said nothing by then asks for itself, before its own part
_FSDP1 = {"_is_flat_param", "_fsdp_flattened"}


def check(rank: CurrentRank, state: object, group: Any = None) -> None:
    """`group`: that of a distributed save, which is yet to use it.

    A save at a line of the script's own choice is left alone, as is one that began earlier.
    """
    is_an_echo = rank.stopping and failures.is_communication(sys.exc_info()[1])
    if not (rank.pending.has_interrupted or is_an_echo) or thread.get_ident() != rank.main_thread:
        return
    if group is None and not (
        communicators.C10D in sys.modules and any(True for _ in tensors.within(state))
    ):
        return
    position = rank.pending.position or rank.pending.tell_position()
    is_spread = group is not None or _has_shards()
    used = {*communicators.keys(group), *_used_since(position, is_spread)}
    deadline = time.monotonic() + rank.spec.abort_after + _PATIENCE
    while is_spread or used:
        level = rank.level
        if why := _APART * (is_spread and level.are_apart) or _SHIFTED * bool(used & level.shifted):
            raise Refused(f"not saved: the stop has found the ranks {why}. Use should_stop()")
        is_sure = level.is_final if used else level.is_known
        is_over = is_sure or rank.pending.is_late or rank.connection.channel.ended
        has_gone_on = rank.pending.position is None
        if is_over or has_gone_on or time.monotonic() > deadline:
            return
        time.sleep(0.005)


def _used_since(position: Position, by_any_collective: bool) -> set[Any]:
    """DTensor's collectives pass the ledger by. Of a plain model only a gather makes a save."""
    if by_any_collective:
        books = (book for book in ledger.books() if book.key in position.counts)
        return {b.key for b in books if b.key and ledger.collectives(b) > position.counts[b.key]}
    calls = (ledger.Call(*entry) for entries, _, _ in list(ledger.lines) for entry in entries)
    gathers = ((call.book.key, call.collectives) for call in calls if call.name.endswith("gather"))
    return {
        key for key, before in gathers if key and before >= position.counts.get(key, before + 1)
    }


@cache
def _has_shards() -> bool:
    if not {"torch.distributed.tensor", "torch.distributed.fsdp"} & sys.modules.keys():
        return False
    kind = sys.modules["torch.optim.optimizer"].Optimizer
    optimizers = [each for each in gc.get_objects() if issubclass(type(each), kind)]
    groups = (group for each in optimizers for group in vars(each).get("param_groups", ()))
    weights = (each for group in groups for each in group["params"])
    return any(type(each).__name__ == "DTensor" or _FSDP1 & vars(each).keys() for each in weights)
