"""Adapts a few modules as they are imported, so that we never import torch ahead of the script."""

import os
from collections.abc import Callable
from typing import Any

from ..._protocol.writers import DCP, OF_FILES
from .. import current
from ..groups import communicators
from ..import_hook import AfterImport
from ..waits import calls
from . import (
    batched_sends,
    checkpoint_save,
    cuda_graphs,
    ddp_groups,
    debugger,
    destroy,
    group_sockets,
    helpers,
    loader_workers,
    operations,
    other_aborts,
    signal_handlers,
    store,
    store_clients,
    update_count,
    workers,
    writers,
)

_HIDDEN = (
    "first_group",
    "script_end",
    "store_clients",
    "update_count",
    "ddp_groups",
)  # from tracebacks
_PATCHES: dict[str, list[Callable[[Any], None]]] = {
    communicators.C10D: [
        destroy.install,
        group_sockets.install,
        batched_sends.install,
        operations.install,
        other_aborts.install,
        store_clients.install,
    ],
    "torch.distributed.rendezvous": [store.install],
    **{name: [writers.install] for name in OF_FILES},
    "torch.optim.optimizer": [update_count.install],
    DCP: [checkpoint_save.install],
    checkpoint_save.THREAD_MODULE: [checkpoint_save.install_for_thread],
    checkpoint_save.PROCESS_MODULE: [checkpoint_save.install_for_process],
    ddp_groups.MODULE: [ddp_groups.install],
    cuda_graphs.MODULE: [cuda_graphs.install],
    loader_workers.MODULE: [loader_workers.install],
    "multiprocessing.process": [helpers.install_for_start],
    **{name: [workers.install_for_spawn] for name in workers.MODULES},
    "multiprocessing.spawn": [helpers.install_for_spawn, workers.install_for_spawn],
    "multiprocessing.util": [helpers.install_for_servers],
    "torch._dynamo.eval_frame": [signal_handlers.install_for_dynamo],
    "pdb": [debugger.install],
}


def _apply(name: str, module: Any) -> None:
    try:
        for patch in _PATCHES[name]:
            patch(module)
    except AttributeError as error:
        if name != "pdb":  # which a script's folder may shadow
            current.warn(f"this version of {name} is not fully supported: {error}")


_HOOK = AfterImport(_PATCHES.keys(), _apply)


def install() -> None:
    calls.files.update(f"{os.path.dirname(__file__)}/{each}.py" for each in _HIDDEN)
    _HOOK.install()
