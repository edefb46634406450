"""Process titles."""

import sys
from contextlib import suppress


def command_line() -> str:
    return " ".join(sys.orig_argv)


def set_title(role: str, command: str) -> None:
    """Show the role in `ps`. Searches for the script, and for `python`, still find the process."""
    # A title is a convenience: PYTHON_EXEC may name an interpreter without setproctitle.
    with suppress(ImportError, OSError):
        from setproctitle import setproctitle

        with open("/proc/self/comm", "r+b", buffering=0) as short_name:
            before = short_name.read().rstrip(b"\n")
            setproctitle(f"nccl_spawn {role}: {command}".encode(errors="replace").decode())
            short_name.write(before)
