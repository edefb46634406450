"""Adapts a few modules as they are imported, so that we never import torch ahead of the script."""

import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from typing import Any

from .. import communicators, current
from . import (
    batched_sends,
    checkpoint_save,
    cuda_graphs,
    debugger,
    destroy,
    group_sockets,
    loader_workers,
    operations,
    store,
)

_PATCHES: dict[str, list[Callable[[Any], None]]] = {
    communicators.C10D: [
        destroy.install,
        group_sockets.install,
        batched_sends.install,
        operations.install,
    ],
    "torch.distributed.rendezvous": [store.install],
    checkpoint_save.MODULE: [checkpoint_save.install],
    checkpoint_save.PROCESS_MODULE: [checkpoint_save.install_for_process],
    cuda_graphs.MODULE: [cuda_graphs.install],
    loader_workers.MODULE: [loader_workers.install],
    "pdb": [debugger.install],
}


class _Finder:
    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _PATCHES:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (
            each.find_spec(name, path, target) for each in others if hasattr(each, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_patch(module: Any) -> None:
                load(module)
                if module.__name__ == name:  # one loader can serve many modules
                    _apply(name, module)

            spec.loader.exec_module = load_and_patch  # type: ignore[method-assign]
        return spec


def _apply(name: str, module: Any) -> None:
    try:
        for patch in _PATCHES[name]:
            patch(module)
    except AttributeError as error:
        if name != "pdb":  # which a script's folder may shadow
            current.warn(f"this version of {name} is not fully supported: {error}")


def install() -> None:
    if not any(isinstance(finder, _Finder) for finder in sys.meta_path):
        sys.meta_path.insert(0, _Finder())
    for name in _PATCHES.keys() & sys.modules.keys():
        _apply(name, sys.modules[name])
