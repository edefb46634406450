"""Keeps the old contents of a file that a clean-up opens to write, until that is closed.

`open` empties the file before the save can be refused or killed, and under torch's launchers this
clean-up would not have run. The script still writes in place, so all that it sees is as usual.
"""

import builtins
import io
import os
import sys
import weakref
from contextlib import ExitStack, suppress
from functools import wraps
from typing import Any

from ..._protocol.frames import module_of, outwards
from ..._system import scratch
from .. import current
from ..groups import communicators
from ..saves import wrong_values

_backups: dict[str, ExitStack] = {}  # by their folder


def install() -> None:
    if hasattr(original := builtins.open, "_nccl_spawn"):
        return
    is_finalizing = sys.is_finalizing  # then nothing can be imported, and our globals may be gone

    @wraps(original)
    def open_and_keep(file: Any, mode: str = "r", *args: Any, **kwargs: Any) -> Any:
        if is_finalizing():
            return original(file, mode, *args, **kwargs)
        folder = _back_up(file) if "w" in str(mode) else None
        try:
            opened = original(file, mode, *args, **kwargs)
        except BaseException:
            _end(folder, restore=True)
            raise
        if folder:
            _watch_close(opened, folder)
        return opened

    vars(open_and_keep)["_nccl_spawn"] = True
    vars(builtins)["open"] = vars(io)["open"] = open_and_keep


def drop_backups() -> None:
    """At the rank's own exit, where Python closes what is still open."""
    for folder in list(_backups):
        _end(folder, restore=False)


def _back_up(file: Any) -> str | None:
    from ..saves import beside

    # One rank's old shard among the others' new ones would load. See saves/new_shards.py.
    callers = map(module_of, outwards(sys._getframe()))
    is_a_shard = any(each.startswith("torch.distributed.checkpoint.") for each in callers)
    if not (rank := current.rank) or is_a_shard or not isinstance(file, str | os.PathLike):
        return None
    if not (rank.pending.has_stopped or communicators.spoiled):  # it has recovered from an abort
        return None
    with ExitStack() as made, suppress(OSError, ValueError):
        path = os.fsdecode(file)
        if os.path.exists(path) and (folder := beside.folder(path, rank.spec.scratch_folder, made)):
            beside.back_up(os.path.realpath(path), folder)
            _backups[folder] = made.pop_all()
            return folder
    return None


def _watch_close(opened: Any, folder: str) -> None:
    reference, refusals = weakref.ref(opened), wrong_values.refusals()

    def close() -> None:
        if (file := reference()) is None or file.closed:
            return
        is_refused = wrong_values.refusals() > refusals
        is_refused &= not file.tell() or isinstance(sys.exc_info()[1], wrong_values.Refused)
        type(file).close(file)
        _end(folder, restore=is_refused)

    opened.close = close


def _end(folder: str | None, restore: bool) -> None:
    if current.rank and folder in _backups:
        with _backups.pop(folder):
            if restore:
                scratch.restore_backup(folder)
