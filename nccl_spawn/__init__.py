"""Launch multi-process PyTorch jobs that stop when told to and leave nothing behind.

PYTEST_DONT_REWRITE: a rank that runs pytest has imported us already, and pytest would warn of it.
"""

# Every rank and guardian imports this file, so it imports nothing until a name is used.
TYPE_CHECKING = False
if TYPE_CHECKING:
    from ._api.functions import run, start
    from ._api.torch_patch import patch_torch
    from ._rank.public import aborted, should_stop, shutdown
    from ._system.errors import LeakError
del TYPE_CHECKING

__all__ = ["LeakError", "aborted", "patch_torch", "run", "should_stop", "shutdown", "start"]

_HOMES = {
    "LeakError": "_system.errors",
    "aborted": "_rank.public",
    "patch_torch": "_api.torch_patch",
    "run": "_api.functions",
    "should_stop": "_rank.public",
    "shutdown": "_rank.public",
    "start": "_api.functions",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from importlib import import_module

    value = globals()[name] = getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
    return value


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
