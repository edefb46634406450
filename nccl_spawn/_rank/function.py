"""The entry points of a rank under start() and run(), called through multiprocessing."""

import io
import os
import pickle
import sys
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn

from .._protocol.messages import RankFds, Spec
from .._system.descriptors import take_contents
from . import current, life
from .current import CurrentRank
from .patches import main_import, multiprocessing_child

Call = tuple[Callable[..., object], tuple[object, ...]]


def begin(spec: Spec, fds: Iterable[int], forked: bool) -> None:
    os.setsid()
    spec.marker.apply()
    if forked:
        multiprocessing_child.drop_parents_exit_handlers()
    life.begin(spec, RankFds(*fds), "fork" if forked else "spawn")


def begin_while_unpickling(spec: Spec, fds: list[Any], forked: bool, import_main: bool) -> None:
    """Called before multiprocessing imports the user's `__main__` again."""
    begin(spec, [each.detach() for each in fds], forked)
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

    life.finish(rank, life.run_users_code(rank, work, _pickle_error if collect else None))


def _rank() -> CurrentRank:
    assert current.rank is not None
    return current.rank


def _pickle_result(result: object) -> bytes:
    try:
        return _by_value(result)
    except Exception as error:
        raise pickle.PicklingError(f"the rank's result cannot be pickled: {error}") from error


def _pickle_error(error: BaseException) -> bytes | None:
    with suppress(Exception):
        return _by_value(error)
    return None


def _by_value(value: object) -> bytes:
    """Copy tensors, to the CPU: they outlive the rank, and the caller needs no CUDA context."""
    import cloudpickle

    tensor = getattr(sys.modules.get("torch"), "Tensor", ())

    class Pickler(cloudpickle.Pickler):  # type: ignore[misc]
        def reducer_override(self, each: Any) -> Any:
            if isinstance(each, tensor) and each.device.type not in ("cpu", "meta"):
                copy = each.detach().cpu().requires_grad_(each.requires_grad)
                if isinstance(each, sys.modules["torch"].nn.Parameter):
                    copy = type(each)(copy, each.requires_grad)
                return copy.__reduce_ex__(pickle.HIGHEST_PROTOCOL)
            return super().reducer_override(each)

    buffer = io.BytesIO()
    Pickler(buffer).dump(value)
    return buffer.getvalue()
