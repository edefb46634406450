"""The entry points of a rank under start() and run(), called through multiprocessing."""

import atexit
import io
import multiprocessing
import os
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import spawn
from typing import Any, NoReturn

from .._protocol.channel import Channel, take_contents
from .._protocol.messages import Spec
from . import current as state
from . import life

Call = tuple[Callable[..., object], tuple[object, ...]]


def begin(spec: Spec, fds: list[int], forked: bool) -> None:
    os.setsid()
    spec.marker.apply()
    if forked:
        atexit._clear()  # those handlers are the parent's
    channel_fd, board_fd, dump_fd = fds
    life.begin(spec, Channel(channel_fd), board_fd, dump_fd, forked)


def begin_while_unpickling(spec: Spec, fds: list[Any], forked: bool, import_main: bool) -> None:
    """Called before multiprocessing imports the user's `__main__` again."""
    begin(spec, [each.detach() for each in fds], forked)
    original = spawn.prepare

    def prepare(data: Any) -> None:
        spawn.prepare = original
        if not import_main:
            data = {key: value for key, value in data.items() if "init_main" not in key}
        life.guard(_rank(), lambda: original(data))

    spawn.prepare = prepare


def load(file: Any) -> Call:
    call: Call = life.guard(_rank(), lambda: pickle.loads(take_contents(file.detach())))
    return call


def main(call: Call, collect: bool, stdin: bool, semaphore_prefix: str) -> NoReturn:
    rank = _rank()
    function, arguments = call
    # Lets the supervisor tell the job's semaphores from the caller's, and remove them.
    multiprocessing.current_process()._config["semprefix"] = semaphore_prefix  # type: ignore[attr-defined]
    if stdin:
        sys.stdin = open(0, closefd=False)  # noqa: SIM115

    def work() -> bytes | None:
        result = function(rank.spec.local_rank, *arguments)
        return _pickle_result(result) if collect else None

    life.finish(rank, life.guard(rank, work, _pickle_error if collect else None))


def _rank() -> state.Rank:
    assert state.current is not None
    return state.current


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
