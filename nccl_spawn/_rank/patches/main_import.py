"""Runs multiprocessing's second import of `__main__` as the rank's own code, or leaves it out."""

from collections.abc import Callable
from multiprocessing import spawn
from typing import Any


def install(run: Callable[[Callable[[], None]], None], import_main: bool) -> None:
    original = spawn.prepare

    def prepare(data: Any) -> None:
        spawn.prepare = original
        if not import_main:
            data = {key: value for key, value in data.items() if "init_main" not in key}
        run(lambda: original(data))

    spawn.prepare = prepare
