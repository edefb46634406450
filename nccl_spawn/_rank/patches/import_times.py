"""Times the script's imports of libraries, so that a restart can say which to preload."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

from ..._protocol import frames
from ..._protocol.messages import Importing
from ..._system.pristine import time

_WORTH_IT = 0.25
_EVERY = 0.05


class _Timer:
    """It finds nothing. A library has taken as long as until the last import that it has made."""

    def __init__(self, send: Callable[[Importing], object]) -> None:
        self._send, self._outermost = send, ""
        self._began = self._due = 0.0

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> None:
        now = time.monotonic()
        if not _is_a_library_on_its_way(self._outermost):
            self._outermost, self._began, self._due = name, now, now + _WORTH_IT
        elif now >= self._due:
            self._due = now + _EVERY
            self._send(Importing(self._outermost, now - self._began))


def _is_a_library_on_its_way(name: str) -> bool:
    with suppress(KeyError, AttributeError, TypeError):
        spec = object.__getattribute__(sys.modules[name], "__spec__")  # a lazy one stays unloaded
        return bool(spec._initializing) and frames.is_library(spec.origin)
    return False


def install(send: Callable[[Importing], object]) -> None:
    sys.meta_path.insert(0, _Timer(send))
