"""Has a stop's dcp.save write beside the old shards, and rename the new ones at its end.

The coordinator does both for all ranks, since it names their files and marks the save complete.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from ..._system import scratch
from .beside import has_room

_MARK = ".metadata"


@contextmanager
def beside(writer: Any, planner: Any, scratch_folder: str) -> Iterator[None]:
    if not isinstance(getattr(writer, "path", None), Path):
        yield
        return
    folder, prepare, finish = writer.path.absolute(), writer.prepare_global_plan, writer.finish
    prefix = f"{scratch.litter_prefix(scratch_folder)}{os.urandom(4).hex()}"

    def prepare_with_other_names(plans: list[Any]) -> Any:
        if not all(getattr(each, "usable", True) for each in plans):
            # The ranks would take their cached plans, and with them an earlier save's names.
            plans = planner._cached_global_plan[planner._cached_plans_key]
        plans = prepare(plans)
        with suppress(OSError, AttributeError):  # a subclass may name its files in another way
            if getattr(writer, "use_collectives", True) and _is_worth_keeping(folder):
                named = [
                    replace(p.storage_data, prefix=prefix + p.storage_data.prefix) for p in plans
                ]
                scratch.note_litter(scratch_folder, str(folder / prefix))
                return [replace(p, storage_data=each) for p, each in zip(plans, named, strict=True)]
        return plans

    def rename_and_finish(metadata: Any, results: list[list[Any]]) -> None:
        places = (each.storage_data for result in results for each in result)
        hidden = [each for each in places if getattr(each, "relative_path", "").startswith(prefix)]
        if hidden:
            scratch.forget_litter(scratch_folder, prefix)
            _rename(folder, prefix, hidden)
        finish(metadata=metadata, results=results)

    vars(writer).update(prepare_global_plan=prepare_with_other_names, finish=rename_and_finish)
    try:
        yield
    finally:
        del vars(writer)["prepare_global_plan"], vars(writer)["finish"]


def _is_worth_keeping(folder: Path) -> bool:
    size = sum(each.stat().st_size for each in folder.glob("*.distcp"))
    return (folder / _MARK).exists() and has_room(folder, size)


def _rename(folder: Path, prefix: str, places: list[Any]) -> None:
    """If some are on other nodes' own disks, all keep their names, by which they load as well."""
    names = {each.relative_path for each in places}
    if names <= set(os.listdir(folder)):
        (folder / _MARK).unlink(missing_ok=True)  # old and new shards together would load
        for name in names:
            (folder / name).replace(folder / name.removeprefix(prefix))
        for each in places:
            each.relative_path = each.relative_path.removeprefix(prefix)
