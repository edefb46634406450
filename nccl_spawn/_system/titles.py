"""Process titles."""

import os
import sys
from contextlib import suppress

from .process import read

_KEEP_ENVIRONMENT = "SPT_NOENV"  # else setproctitle takes the room of /proc/PID/environ too


def command_line() -> tuple[str, ...]:
    return tuple(sys.orig_argv)


def set_title(role: str, command: tuple[str, ...]) -> None:
    """Show the role in `ps`, unless a search for the script would then miss the process."""
    title = _fitted(f"nccl_spawn {role}:", command, len(read(os.getpid(), "cmdline")) - 1)
    if title is None:
        return
    users = os.environ.get(_KEEP_ENVIRONMENT)
    os.environ[_KEEP_ENVIRONMENT] = "1"
    # A title is a convenience: PYTHON_EXEC may name an interpreter without setproctitle.
    with suppress(ImportError, OSError):
        from setproctitle import setproctitle

        with open("/proc/self/comm", "r+b", buffering=0) as short_name:
            before = short_name.read().rstrip(b"\n")
            setproctitle(title)
            short_name.write(before)
    del os.environ[_KEEP_ENVIRONMENT]
    if users is not None:
        os.environ[_KEEP_ENVIRONMENT] = users


def _fitted(role: str, command: tuple[str, ...], room: int) -> str | None:
    """Cut the end. If the script's name goes with it, first drop the folders and then the start."""
    at = next((index for index, word in enumerate(command) if word.endswith(".py")), 0)
    short = [*map(os.path.basename, command[: at + 1]), *command[at + 1 :]]
    for words in (command, short, short[at:]):
        whole = " ".join([role, *words]).encode(errors="replace")
        title = whole[:room].decode(errors="ignore")
        if title.startswith(role) and "".join(short[at : at + 1]) in title:
            return title
    return None
