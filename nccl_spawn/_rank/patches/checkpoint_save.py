"""Begins no distributed checkpoint from wrong values, and tells when all ranks are in one."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import wraps
from typing import Any

from ..._system.pristine import thread
from .. import current
from ..groups import communicators
from ..saves import in_progress, mixed_steps, threads, wrong_values

# From torch 2.7.
THREAD_MODULE = "torch.distributed.checkpoint._async_thread_executor"
PROCESS_MODULE = "torch.distributed.checkpoint._async_process_executor"


def install(module: Any) -> None:
    import inspect

    save = getattr(module, "_save_state_dict", None)  # from torch 2.2
    if save is None or hasattr(save, "__wrapped__"):
        return

    @wraps(save)
    def guarded(*args: Any, **kwargs: Any) -> Any:
        rank, given = current.rank, inspect.signature(save).bind(*args, **kwargs).arguments
        if rank is None:
            return save(*args, **kwargs)
        mixed_steps.check(rank, _checked(given["state_dict"]), _group(given))
        with ExitStack() as guards:
            if rank.is_in_a_stop():
                from ..saves import new_shards

                writer, planner = given["storage_writer"], given.get("planner")
                guards.enter_context(new_shards.beside(writer, planner, rank.spec.scratch_folder))
            if thread.get_ident() == rank.main_thread:
                guards.callback(setattr, in_progress, "have_all_entered", bool)
                in_progress.have_all_entered = _all_have_entered(given)
            return save(*args, **kwargs)

    module._save_state_dict = guarded


def install_for_thread(module: Any) -> None:
    """A thread that began only after a destroy would save its rank's part as a whole checkpoint."""
    kind = module._ThreadBasedAsyncCheckpointExecutor
    execute = kind.execute_save
    if hasattr(execute, "__wrapped__"):
        return

    @wraps(execute)
    def hand_over(*args: Any, **kwargs: Any) -> Any:
        _check_level(kwargs)
        threads.handed_over.add(saving := execute(*args, **kwargs))
        return saving

    kind.execute_save = hand_over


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
                checked.set_result(_checked(staging.result()))
            except Exception as error:
                checked.set_exception(error)

        staging.add_done_callback(pass_on)
        return checked

    @wraps(execute)
    def guarded(executor: Any, state: Any, **kwargs: Any) -> Any:
        _check_level(kwargs)
        state = once_checked(state) if isinstance(state, Future) else _checked(state)
        threads.handed_over.add(saving := execute(executor, state, **kwargs))
        return saving

    kind.execute_save = guarded


def _check_level(given: dict[str, Any]) -> None:
    if rank := current.rank:
        mixed_steps.check(rank, None, _group(given))


def _group(given: dict[str, Any]) -> Any:
    if given.get("no_dist"):
        return None
    return given.get("process_group") or communicators.default_group()


def _checked(state: Any) -> Any:
    if rank := current.rank:
        wrong_values.check(state, rank.marks.catch_up)
    return state


def _all_have_entered(given: dict[str, Any]) -> Callable[[], bool]:
    """Known at the second collective. Until then a peer may have been interrupted before this save,
    and if we went on, the save in its `finally` would be taken for its part of ours."""
    if (group := _group(given)) is None:
        return lambda: True
    backends = communicators.backends([group])
    before = sum(map(communicators.count, backends))
    return lambda: sum(map(communicators.count, backends)) >= before + 2
