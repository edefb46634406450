"""Finds the save or the optimizer's update that a thread is in the middle of.

It reads the stack once a stop has come, so a step pays nothing, and no optimizer is patched.
"""

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any, NamedTuple

from ..._protocol.frames import module_of, outwards
from ..._protocol.writers import DCP, WRITERS

_OPTIMIZER = "torch.optim.optimizer"
# Their `step` only hands the training step to the real optimizer.
_PASS_ON = ("lightning.", "lightning_fabric.", "pytorch_lightning.")

# Whether every rank has entered the main thread's dcp.save. See patches/checkpoint_save.py.
have_all_entered: Callable[[], bool] = bool


class InProgress(NamedTuple):
    frame: FrameType  # the outermost that must return
    optimizer: Any = None  # None: it is a save
    has_closure: bool = False


def is_writer(frame: FrameType) -> bool:
    return frame.f_code.co_name in WRITERS.get(module_of(frame), ())


def has_returned(frame: FrameType) -> bool:
    """As against raised. Also true while a profile function is being told of that."""
    from opcode import opname

    return opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN")


def on_main_thread(top: FrameType | None) -> InProgress | None:
    stack = [f for f in outwards(top) if (is_writer(f) or _is_step(f)) and not has_returned(f)]
    saves = [f for f in stack if is_writer(f) and (module_of(f) != DCP or have_all_entered())]
    return _update(stack) or (InProgress(saves[-1]) if saves else None)


def _update(stack: list[FrameType]) -> InProgress | None:
    kind = getattr(sys.modules.get(_OPTIMIZER), "Optimizer", None)
    found = [f for f in stack if kind and _is_step(f) and issubclass(type(_first(f)), kind)]
    steps = [frame for frame in found if frame.f_code.co_name == "step"]
    if not found or (steps and all(map(_has_changed_nothing, steps))):
        return None
    has_closure = any(frame.f_locals.get("closure") for frame in steps)
    return InProgress(found[-1], _first(found[-1]), has_closure)


def _is_step(frame: FrameType) -> bool:
    """torch's wrapper also runs the hooks, and a `step` that has another name in its code."""
    name, module = frame.f_code.co_name, module_of(frame)
    is_wrapper = (module, name) == (_OPTIMIZER, "wrapper")
    return is_wrapper or (name == "step" and not module.startswith(_PASS_ON))


def _first(frame: FrameType) -> Any:
    code = frame.f_code
    return frame.f_locals.get(code.co_varnames[0] if code.co_argcount else "self")


def _has_changed_nothing(step: FrameType) -> bool:
    """So it is in its closure, at most, which under Lightning is the whole training step.

    torch's optimizers change weights only once they have taken up a `group` of them. Of any other
    we know nothing: SAM, for one, runs its closure on weights that it has displaced.
    """
    is_compiled = any(module_of(each).startswith("torch._dynamo.") for each in outwards(step))
    given = step.f_locals if module_of(step).startswith("torch.optim.") and not is_compiled else {}
    return bool(given.get("closure")) and "group" not in given
