"""Has each optimizer's updates counted, by one of torch's global hooks.

By that, ranks that are one update apart save no mix of the two.
"""

from contextlib import suppress
from functools import wraps
from typing import Any

from ..saves import positions


def install(module: Any) -> None:
    hooks = module._global_optimizer_post_hooks.values()
    if any(getattr(each, "__module__", "") == __name__ for each in hooks):  # in a rank's fork
        return
    begin = module.Optimizer.__init__
    torch, before_2_3 = module.torch, getattr(module, "is_compiling", None)

    @wraps(begin)
    def begin_and_tally(optimizer: Any, /, *args: Any, **kwargs: Any) -> None:
        begin(optimizer, *args, **kwargs)
        if not (before_2_3 or torch.compiler.is_compiling)():
            with suppress(Exception):  # a library's groups may hold anything
                positions.tally(optimizer)

    def after_step(optimizer: Any, args: object, kwargs: object) -> None:
        # Dynamo would compile the step again for each count.
        if not (before_2_3 or torch.compiler.is_compiling)():
            with suppress(Exception):
                positions.tally(optimizer).add()

    module.Optimizer.__init__ = begin_and_tally
    module.register_optimizer_step_post_hook(after_step)
