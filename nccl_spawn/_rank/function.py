"""The entry points of a rank under start() and run(), called through multiprocessing."""

import os
import pickle
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from .._system import collector

with collector.paused():
    from .._protocol.messages import RankFds, Spec
    from .._system.descriptors import take_contents
    from . import current, life
    from .current import CurrentRank
    from .patches import main_import, multiprocessing_child

Call = tuple[Callable[..., object], tuple[object, ...]]


def begin(spec: Spec, fds: Iterable[int], method: str) -> None:
    """`method` is multiprocessing's, or for a rank of a fork server "warm" or "warm and brief"."""
    os.setsid()
    spec.marker.apply()
    if method in ("fork", "forkserver"):
        multiprocessing_child.drop_parents_exit_handlers()
    life.begin(spec, RankFds(*fds), "spawn" if method in ("spawn", "warm") else "fork")


def begin_while_unpickling(spec: Spec, fds: list[Any], method: str, import_main: bool) -> None:
    """Called before multiprocessing imports the user's `__main__` again."""
    begin(spec, [each.detach() for each in fds], method)
    main_import.install(partial(life.run_users_code, _rank()), import_main)


def load(file: Any) -> Call:
    call: Call = life.run_users_code(_rank(), lambda: pickle.loads(take_contents(file.detach())))
    return call


def main(call: Call, collect: bool, stdin: bool, semaphore_prefix: str) -> NoReturn:
    rank = _rank()
    function, arguments = call
    multiprocessing_child.install(semaphore_prefix, stdin)

    def work() -> bytes | None:
        result = function(rank.spec.local_rank, *arguments)
        return _pickle_result(result) if collect else None

    life.finish(rank, life.run_users_code(rank, work, partial(_pickle_error, collect)))


def _rank() -> CurrentRank:
    assert current.rank is not None
    return current.rank


def _pickle_result(result: object) -> bytes:
    from .results import pickled

    try:
        return pickled(result)
    except Exception as error:
        raise pickle.PicklingError(f"the rank's result cannot be pickled: {error}") from error


def _pickle_error(reads_gpu: bool, error: BaseException) -> bytes | None:
    """Under start() no GPU is read: that may block, and the failure is not yet reported."""
    with suppress(Exception):
        from .results import pickled

        return pickled(error, reads_gpu)
    return None
