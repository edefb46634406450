"""Gives Ctrl-C to pdb while it is at its prompt. After `continue`, Ctrl-C stops the job again."""

from functools import wraps
from typing import Any

from ..._protocol.messages import Debugging
from .. import current


def install(pdb: Any) -> None:
    original = pdb.Pdb.interaction
    if hasattr(original, "__wrapped__"):
        return

    @wraps(original)
    def interaction(self: Any, *args: Any, **kwargs: Any) -> Any:
        rank = current.rank
        if rank is None or rank.debugging:
            return original(self, *args, **kwargs)
        self.nosigint = rank.debugging = True
        rank.send(Debugging(True))
        try:
            return original(self, *args, **kwargs)
        finally:
            rank.debugging = False
            rank.send(Debugging(False))

    pdb.Pdb.interaction = interaction
