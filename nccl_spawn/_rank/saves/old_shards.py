"""Keeps the distributed checkpoint that a stop's save writes over, until the new one is complete.

The coordinator does so for all ranks, once they have entered the save and before one has written.
It does not put the files back itself, since a peer may be writing still: the job's end does that.
"""

import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..._system import scratch
from . import beside

_MARK = ".metadata"  # written last
_unfinished: dict[str, ExitStack] = {}  # by folder: what removes its backup


@contextmanager
def kept(writer: Any, scratch_folder: str) -> Iterator[None]:
    if not isinstance(getattr(writer, "path", None), Path):
        yield
        return
    folder, prepare = os.path.realpath(writer.path), writer.prepare_global_plan

    def prepare_and_keep(plans: list[Any]) -> Any:
        if folder not in _unfinished and getattr(writer, "use_collectives", True):
            with suppress(OSError):
                _keep(Path(folder), len(plans), scratch_folder)
        return prepare(plans)

    vars(writer)["prepare_global_plan"] = prepare_and_keep
    try:
        yield
    finally:
        del vars(writer)["prepare_global_plan"]
    _unfinished.pop(folder, ExitStack()).close()


def _keep(folder: Path, ranks: int, scratch_folder: str) -> None:
    shards = list(folder.glob("__*_*.distcp"))
    # On a node's own disk we would bring back our old parts among the others' new ones.
    has_all = len({each.name.split("_")[2] for each in shards}) >= ranks
    size = sum(each.stat().st_size for each in shards)
    if not has_all or any(map(Path.is_symlink, shards)) or not beside.has_room(folder, size):
        return
    with ExitStack() as made:
        if hidden := beside.folder(str(folder / _MARK), scratch_folder, made):
            made.callback(scratch.restore_backup, hidden)
            scratch.restore_only_while(hidden, _MARK)
            for each in shards:
                beside.back_up(str(each), hidden)
            _unfinished[str(folder)] = made.pop_all()
