"""Passes the calls of a function by one of ours, even where it was already imported by name."""

import sys
from collections.abc import Callable, Iterable
from functools import partial, update_wrapper
from types import CodeType, FunctionType
from typing import Any


def reroute(function: Any, through: Callable[..., Any]) -> bool:
    """`through` gets the original and the arguments. Return whether that could be done.

    Rebinding the name would miss those imports, so the function keeps its identity and gets new
    code. One with a closure cannot, and is most likely another library's wrapper.
    """
    if type(function) is not FunctionType or function.__closure__:
        return False
    code, given = function.__code__, function.__kwdefaults__
    if "_nccl_spawn" not in (given or ()):
        original = FunctionType(code, function.__globals__, None, function.__defaults__)
        original.__kwdefaults__ = given
        vars(function)["__wrapped__"] = update_wrapper(original, function)  # for `inspect`
        del vars(original)["__wrapped__"]
        vars(function)["_torchdynamo_disable"] = True  # it ends a graph, as it did
        function.__kwdefaults__ = {"_nccl_spawn": partial(through, original)}
        function.__code__ = _call.__code__.replace(co_name=code.co_name)
    return True


def unwrapped(module: Any, name: str) -> Any:
    """The module's own function, below decorators, dispatchers and other libraries' wrappers."""
    function = getattr(module, name, None)
    while function and getattr(function, "__globals__", None) is not vars(module):
        function = getattr(function, "__wrapped__", None)
    return function


def _call(*args: Any, _nccl_spawn: Any, **kwargs: Any) -> Any:
    return _nccl_spawn(*args, **kwargs)  # this runs with the globals of the function's module


def hide_from_dynamo(codes: Iterable[CodeType]) -> None:
    """After a graph break it would compile our frames, as it does any that it does not know."""
    frames = sys.modules["torch"]._C._dynamo.eval_frame
    for code in codes:
        if hasattr(frames, "set_code_exec_strategy"):
            skip = frames._FrameAction.SKIP
            frames.set_code_exec_strategy(code, frames._FrameExecStrategy(skip, skip))
        else:
            frames.skip_code(code)
