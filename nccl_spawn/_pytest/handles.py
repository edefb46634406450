"""What Python's standard library knows of the children of this process."""

import subprocess
import sys
from collections.abc import Iterable
from typing import Any


def _children() -> Any:
    return getattr(sys.modules.get("multiprocessing.process"), "_children", ())


def _references(held_once: Iterable[object]) -> dict[int, int]:
    return {getattr(each, "pid", 0): sys.getrefcount(each) for each in list(held_once)}


def dropped() -> set[int]:
    """The pids of those whose Popen or Process nobody holds any more."""
    collected = {each.pid for each in subprocess._active}  # type: ignore[attr-defined]
    bare = _references({object()})[0]  # multiprocessing's own set holds each of its children
    return collected | {pid for pid, count in _references(_children()).items() if count <= bare}


def awaited_at_exit() -> set[int]:
    """Those for which multiprocessing will wait for ever."""
    return {each.pid for each in list(_children()) if not each.daemon}
