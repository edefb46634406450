"""cloudpickle, as run() uses it in both directions."""

import marshal
import sys
from collections import ChainMap
from importlib import import_module
from importlib.machinery import PathFinder
from types import CodeType, FunctionType
from typing import Any, ClassVar

import cloudpickle


def is_in_main(definition: Any) -> bool:
    """Whether pickle would find this function or class by its name in `__main__`."""
    found = vars(sys.modules["__main__"]).get(definition.__qualname__)
    return definition.__module__ == "__main__" and found is definition


def is_definition(value: object) -> bool:
    return issubclass(type(value), type | FunctionType)


def _is_only_pytests(name: str) -> bool:
    """Whether pytest has loaded this module from a file that no new process would find."""
    spec = getattr(sys.modules.get(name), "__spec__", None)
    if spec is None or type(spec.loader).__name__ != "AssertionRewritingHook":
        return False
    path, found = None, None
    for part in name.split("."):
        if (found := PathFinder.find_spec(part, path)) is None:
            return True
        path = list(found.submodule_search_locations or ())
    return found is None or found.origin != spec.origin


def _attribute(module: str, name: str) -> object:
    return getattr(import_module(module), name)


def reduce_tensor(tensor: Any, protocol: int) -> Any:
    """For float8 and other newer types, torch pickles a storage that it then cannot load."""
    torch = sys.modules["torch"]

    def typed(part: Any) -> Any:
        if type(part) is torch.UntypedStorage:
            return torch.TypedStorage(wrap_storage=part, dtype=torch.uint8, _internal=True)
        return tuple(map(typed, part)) if type(part) is tuple else part

    return typed(tensor.__reduce_ex__(protocol))


class ValuePickler(cloudpickle.Pickler):  # type: ignore[misc]
    dispatch_table: ClassVar[Any] = ChainMap(
        # cloudpickle would drop the file's name, which tracebacks, verdicts and coverage need.
        {CodeType: lambda code: (marshal.loads, (marshal.dumps(code),))},
        cloudpickle.Pickler.dispatch_table,
    )

    def reducer_override(self, value: Any) -> Any:
        if not is_definition(value):
            return NotImplemented
        # pytest's exceptions claim to be built in, and it would not know a copy of their class.
        place = "_pytest.outcomes", value.__name__
        if getattr(sys.modules.get(place[0]), place[1], None) is value:
            return _attribute, place
        name = value.__module__
        if name in cloudpickle.list_registry_pickle_by_value() or not _is_only_pytests(name):
            return super().reducer_override(value)
        module = sys.modules[name]
        cloudpickle.register_pickle_by_value(module)
        try:
            return super().reducer_override(value)
        finally:
            cloudpickle.unregister_pickle_by_value(module)
