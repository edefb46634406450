"""Has each optimizer's updates counted, by one of torch's global hooks."""

from typing import Any

from ..saves import positions


def install(module: Any) -> None:
    hooks = module._global_optimizer_post_hooks.values()
    if any(getattr(each, "__module__", "") == __name__ for each in hooks):  # in a rank's fork
        return
    torch, before_2_3 = module.torch, getattr(module, "is_compiling", None)

    def after_step(optimizer: Any, args: object, kwargs: object) -> None:
        # Dynamo would compile the step again for each count.
        if not (before_2_3 or torch.compiler.is_compiling)():
            positions.count_update(optimizer)

    module.register_optimizer_step_post_hook(after_step)
