"""Notes which groups DDP uses, since its collectives are made in native code."""

from contextlib import suppress
from functools import wraps
from typing import Any

from ..waits import ledger

MODULE = "torch.nn.parallel.distributed"


def install(module: Any) -> None:
    kind = module.DistributedDataParallel
    prepare = kind._ddp_init_helper
    if hasattr(prepare, "__wrapped__"):
        return

    @wraps(prepare)
    def note_and_prepare(ddp: Any, /, *args: Any, **kwargs: Any) -> Any:
        with suppress(Exception):  # an odd group is for torch to refuse
            for book in ledger.open_books(ddp.process_group)[:2]:
                book.is_ddps = True
        return prepare(ddp, *args, **kwargs)

    kind._ddp_init_helper = note_and_prepare
