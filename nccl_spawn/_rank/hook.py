"""What nccl_spawn.pth runs in each new Python of a job. The rest waits for torch.distributed."""

import os
from contextlib import suppress
from typing import Any

from .import_hook import AfterImport

_at_first: dict[str, str | None] = {}


def _on_import(name: str, c10d: Any) -> None:
    from .patches import first_group, store_clients

    with suppress(AttributeError):  # a torch that we do not know is left as it is
        first_group.install(c10d, _at_first)
        store_clients.install(c10d)


_HOOK = AfterImport(["torch.distributed.distributed_c10d"], _on_import)


def install() -> None:
    _at_first.update({name: os.environ.get(name) for name in ("MASTER_PORT", "WORLD_SIZE")})
    _HOOK.install()
