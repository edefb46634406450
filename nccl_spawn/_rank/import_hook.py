"""Calls a function when one of some modules has been imported."""

import sys
from collections.abc import Callable, Collection
from importlib.machinery import ModuleSpec
from typing import Any


class AfterImport:
    def __init__(self, names: Collection[str], call: Callable[[str, Any], None]) -> None:
        self._names, self._call = names, call

    def install(self) -> None:
        """Those that are imported already get their call now."""
        if self not in sys.meta_path:
            sys.meta_path.insert(0, self)
        for name in sys.modules.keys() & self._names:
            self._call(name, sys.modules[name])

    def uninstall(self) -> None:
        sys.meta_path[:] = [each for each in sys.meta_path if each is not self]

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in self._names:
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        specs = (
            each.find_spec(name, path, target) for each in others if hasattr(each, "find_spec")
        )
        spec = next(filter(None, specs), None)
        if spec is not None and spec.loader is not None:
            load = spec.loader.exec_module

            def load_and_call(module: Any) -> None:
                load(module)
                if module.__name__ == name:  # one loader can serve many modules
                    self._call(name, module)

            spec.loader.exec_module = load_and_call  # type: ignore[method-assign]
        return spec
