"""Lets a distributed checkpoint end before the stop raises, and begins none from wrong tensors."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from ..._system.pristine import thread
from .. import current
from ..groups import communicators

MODULE = "torch.distributed.checkpoint.state_dict_saver"
PROCESS_MODULE = "torch.distributed.checkpoint._async_process_executor"  # from torch 2.7


def install(module: Any) -> None:
    import inspect

    save = getattr(module, "_save_state_dict", None)  # from torch 2.2
    if save is None or hasattr(save, "__wrapped__"):
        return

    @wraps(save)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        rank = current.rank
        _refuse_if_spoiled()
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


def install_for_process(module: Any) -> None:
    """That kind of async_save runs the function above in a process that knows of no abort."""
    from concurrent.futures import Future

    kind = module._ProcessBasedAsyncCheckpointExecutor
    execute = kind.execute_save
    if hasattr(execute, "__wrapped__"):
        return

    def once_checked(staging: Any) -> Any:
        checked: Future[Any] = Future()

        def pass_on(_: Any) -> None:
            try:
                _refuse_if_spoiled()
                checked.set_result(staging.result())
            except Exception as error:
                checked.set_exception(error)

        staging.add_done_callback(pass_on)
        return checked

    @wraps(execute)
    def guarded(executor: Any, state: Any, **kwargs: Any) -> Any:
        _refuse_if_spoiled()
        state = once_checked(state) if isinstance(state, Future) else state
        return execute(executor, state, **kwargs)

    kind.execute_save = guarded


def _refuse_if_spoiled() -> None:
    if current.rank and communicators.spoiled:
        raise RuntimeError("not saved: an NCCL communicator was aborted under this rank's work")


def _all_have_entered(given: dict[str, Any]) -> Callable[[], bool]:
    """Known at the second collective. Until then a peer may have been interrupted before this save,
    and if we went on, the save in its `finally` would be taken for its part of ours."""
    if given.get("no_dist"):
        return lambda: True
    group = given.get("process_group") or communicators.default_group()
    backends = communicators.backends([group])
    before = sum(map(communicators.count, backends))
    return lambda: sum(map(communicators.count, backends)) >= before + 2
