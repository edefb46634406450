"""What the command line is to run, and with which Python."""

import os
import shutil
import sys
from argparse import Namespace

from .._protocol import settings
from .._protocol.messages import Script
from .._system.errors import UsageError

_NO_PYTHON = "is no Python script. Add --no-python, or --wrap for a launcher"


def find(flags: Namespace, command: list[str]) -> tuple[str | None, Script]:
    """None: it runs as any other command."""
    if flags.run_path:
        flags.no_python = flags.module = None
    if flags.no_python and (flags.module or flags.preload):
        raise UsageError(f"--no-python cannot go with {'-m' if flags.module else '--preload'}")
    is_command = flags.no_python or flags.wrap
    python = None if is_command else os.environ.get("PYTHON_EXEC") or sys.executable
    script = Script(command, bool(flags.module))
    check_working_folder_for(python, script)
    if not shutil.which(python or command[0]):
        advice = ". Put `python` before a script" * (command[0].endswith(".py") and not python)
        raise UsageError(f"cannot run {python or command[0]}: not found, or not executable{advice}")
    if python and not flags.module and command[0].endswith(".sh"):
        raise UsageError(f"{command[0]} {_NO_PYTHON}")
    if not python or flags.module or os.access(command[0], os.R_OK):
        return python, script
    if os.path.exists(command[0]) or not (found := shutil.which(command[0])):
        problem = "no permission" if os.path.exists(command[0]) else "no such file"
        raise UsageError(f"cannot read the script {command[0]}: {problem}")
    return _for_console_script(found, python, flags), Script([found, *command[1:]], False)


def _for_console_script(path: str, python: str, flags: Namespace) -> str | None:
    """One of another environment runs under the Python that it names."""
    with open(path, "rb") as file:
        first, _, rest = os.fsdecode(file.read(4096)).partition("\n")
    # Where the path is too long for `#!`, pip and uv write a shell's `exec` on the next line.
    line = rest.partition("\n")[0] if rest.startswith("'''exec'") else first
    if not first.startswith("#!") or "python" not in line:
        raise UsageError(f"{path} {_NO_PYTHON}")
    if os.path.join(os.path.dirname(shutil.which(python) or ""), "python") in line:
        return python
    if flags.preload:
        raise UsageError(f"--preload cannot go with {path}, which is another Python's")
    return None


def check_working_folder_for(python: str | None, script: Script) -> None:
    """A command with a full path can do without one."""
    if python or (os.sep in script.argv[0] and not os.path.isabs(script.argv[0])):
        settings.check_working_folder()
