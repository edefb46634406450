"""How to run one of our modules in a new Python process."""

import os
import select
import sys

PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))
_HEAD_START = 0.1


def entry_code(module: str, first: str = "") -> str:
    """Code for `python -c` that calls main() in one of our modules, whatever the folder holds."""
    return (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"{PACKAGE_ROOT!r} in sys.path or sys.path.append({PACKAGE_ROOT!r}); "
        f"{first}from nccl_spawn.{module} import main; main()"
    )


def helper_code(module: str) -> str:
    """As entry_code, for a helper whose standard input is a socket that its owner never writes to.

    It leaves the CPUs to the ranks while they start, unless the owner has gone.
    """
    return entry_code(module, f"import select; select.select([0], [], [], {_HEAD_START}); ")


def bare_environment() -> dict[str, str]:
    """Variables under which `python -S` finds this Python's standard library, and nothing else.

    `-I` would be simpler, but some installations find their library only through PYTHONHOME or
    PYTHONPATH. The caller's own values will not do: they may be relative, or shadow a module.
    """
    files = filter(None, (getattr(module, "__file__", None) for module in (os, select)))
    prefixes = sys.base_prefix, sys.base_exec_prefix
    return {
        **{name: value for name, value in os.environ.items() if not name.startswith("PYTHON")},
        "PYTHONHOME": os.pathsep.join(map(os.path.abspath, prefixes)),
        "PYTHONPATH": os.pathsep.join(os.path.dirname(os.path.abspath(file)) for file in files),
        "PYTHONPLATLIBDIR": sys.platlibdir,
    }
