"""Adapts a few modules as they are imported, so that we never import torch ahead of the script."""

import sys
from collections.abc import Callable
from functools import wraps
from importlib.machinery import ModuleSpec
from typing import Any

from ..._protocol.messages import Debugging
from .. import communicators, teardown
from .. import current as state
from . import loader_workers as loaders
from . import store as rendezvous


def _hook_pdb(pdb: Any) -> None:
    """At pdb's prompt Ctrl-C is pdb's. After `continue` it stops the job again."""
    original = pdb.Pdb.interaction
    if hasattr(original, "__wrapped__"):
        return

    @wraps(original)
    def interaction(self: Any, *args: Any, **kwargs: Any) -> Any:
        rank = state.current
        if rank is None or rank.debugging:
            return original(self, *args, **kwargs)
        self.nosigint = rank.debugging = True
        rank.send(Debugging(True))
        try:
            return original(self, *args, **kwargs)
        finally:
            rank.debugging = False
            rank.send(Debugging(False))

    pdb.Pdb.interaction = interaction


_HOOKS: dict[str, Callable[[Any], None]] = {
    communicators.C10D: teardown.hook_destroy,
    "torch.distributed.rendezvous": rendezvous.hook_store,
    "torch.utils.data.dataloader": loaders.hook_loader,
    "pdb": _hook_pdb,
}


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _HOOKS:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (
            each.find_spec(name, path, target) for each in others if hasattr(each, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_hook(module: Any) -> None:
                load(module)
                if module.__name__ == name:  # one loader can serve many modules
                    _apply(name, module)

            spec.loader.exec_module = load_and_hook  # type: ignore[method-assign]
        return spec


def _apply(name: str, module: Any) -> None:
    try:
        _HOOKS[name](module)
    except AttributeError as error:
        if name != "pdb":  # which a script's folder may shadow
            state.warn(f"this version of {name} is not fully supported: {error}")


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    for name in _HOOKS.keys() & sys.modules.keys():
        _apply(name, sys.modules[name])
