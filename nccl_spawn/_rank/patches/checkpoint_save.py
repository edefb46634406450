"""Lets a distributed checkpoint end before the stop raises, and begins none from wrong tensors."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from ..._system.pristine import thread
from .. import communicators, current

MODULE = "torch.distributed.checkpoint.state_dict_saver"


def install(module: Any) -> None:
    import inspect

    save = getattr(module, "_save_state_dict", None)  # from torch 2.2
    if save is None or hasattr(save, "__wrapped__"):
        return

    @wraps(save)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        rank = current.rank
        if rank and communicators.spoiled:
            raise RuntimeError("not saved: an NCCL communicator was aborted under this rank's work")
        if rank is None or thread.get_ident() != rank.main_thread:
            return save(*args, **kwargs)
        given = inspect.signature(save).bind(*args, **kwargs).arguments
        try:
            rank.pending.is_saving = _all_have_entered(given)
            result = save(*args, **kwargs)
        finally:
            rank.pending.is_saving = bool
        rank.pending.deliver()
        return result

    module._save_state_dict = guarded


def _all_have_entered(given: dict[str, Any]) -> Callable[[], bool]:
    """Known at the second collective. Until then a peer may have been interrupted before this save,
    and if we went on, the save in its `finally` would be taken for its part of ours."""
    if given.get("no_dist"):
        return lambda: True
    group = given.get("process_group") or communicators.default_group()
    backends = communicators.backends([group])
    before = sum(map(communicators.count, backends))
    return lambda: sum(map(communicators.count, backends)) >= before + 2
