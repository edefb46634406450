"""Gives Ctrl-C to pdb while it is at its prompt. After `continue`, Ctrl-C stops the job again."""

from functools import wraps
from typing import Any

from ..._protocol.messages import Debugging
from .. import current
from ..current import CurrentRank

_PATIENCE = 5.0


def install(pdb: Any) -> None:
    original = pdb.Pdb.interaction
    if hasattr(original, "__wrapped__"):
        return

    @wraps(original)
    def interaction(self: Any, *args: Any, **kwargs: Any) -> Any:
        rank = current.rank
        if rank is None or rank.debugging:
            return original(self, *args, **kwargs)
        self.nosigint = True
        _tell(rank, True)
        try:
            return original(self, *args, **kwargs)
        finally:
            _tell(rank, False)

    pdb.Pdb.interaction = interaction


def _tell(rank: CurrentRank, active: bool) -> None:
    """The supervisor decides whose a Ctrl-C is, so it must know before the user can."""
    rank.debugging = active
    rank.send_and_wait(Debugging(active), _PATIENCE)
