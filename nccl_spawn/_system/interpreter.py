"""How to run one of our modules in a new Python process."""

import os
import select
import sys

PACKAGE_ROOT = os.path.dirname(os.path.dirname(os.path.dirname(os.path.abspath(__file__))))


def entry_code(module: str) -> str:
    """Code for `python -c` that calls main() in one of our modules, whatever the folder holds."""
    return (
        "import sys; sys.path[:] = filter(None, sys.path); "
        f"{PACKAGE_ROOT!r} in sys.path or sys.path.append({PACKAGE_ROOT!r}); "
        f"from nccl_spawn.{module} import main; main()"
    )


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
