"""The entry point of a rank under the command line: runs the script as `python script.py` does."""

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any, NoReturn

from .._protocol.channel import Channel
from .._protocol.messages import Script, Spec
from . import life
from .current import Rank


def main() -> NoReturn:
    channel_fd, board_fd, dump_fd = map(int, sys.argv[1:4])
    channel = Channel(channel_fd)
    order: Any = next(channel.receive(), None)  # sent before this process was started
    spec, script = order
    run(spec, script, channel, board_fd, dump_fd, add_path=True)


def run(
    spec: Spec, script: Script, channel: Channel, board_fd: int, dump_fd: int, add_path: bool
) -> NoReturn:
    rank = life.begin(spec, channel, board_fd, dump_fd, forked=False)
    _leave_tracebacks_to_supervisor(rank)
    if add_path:
        prepare_path(script)
    life.guard(rank, lambda: _execute(script))
    life.finish(rank)


def prepare_path(script: Script) -> None:
    target = script.argv[0]
    if not script.as_module and _is_package(target):
        sys.path.insert(0, os.path.abspath(target))
    elif not getattr(sys.flags, "safe_path", False):
        folder = os.getcwd() if script.as_module else os.path.dirname(os.path.realpath(target))
        sys.path.insert(0, folder)


def _is_package(path: str) -> bool:
    """Whether it is a folder or a zip file, which Python runs through its `__main__`."""
    for hook in sys.path_hooks:
        try:
            hook(path)
        except ImportError:
            continue
        return True
    return False


def _execute(script: Script) -> None:
    target, *arguments = script.argv
    module = sys.modules["__main__"] = ModuleType("__main__")
    vars(module).update(__builtins__=builtins, __annotations__={})
    sys.orig_argv = [sys.orig_argv[0], "-u", *["-m"] * script.as_module, *script.argv]
    sys.argv = ["-m" if script.as_module else target, *arguments]
    if script.as_module or _is_package(target):
        import runpy

        name = target if script.as_module else "__main__"
        runpy._run_module_as_main(name, script.as_module)  # type: ignore[attr-defined]
        return
    path = os.path.join(os.getcwd(), target)
    loader = (SourcelessFileLoader if path.endswith(".pyc") else SourceFileLoader)("__main__", path)
    vars(module).update(__file__=path, __cached__=None, __loader__=loader)
    if isinstance(loader, SourceFileLoader):  # its get_code would write a cache file
        code: Any = compile(loader.get_data(path), path, "exec", dont_inherit=True)
    else:
        code = loader.get_code("__main__")
    exec(code, vars(module))


def _leave_tracebacks_to_supervisor(rank: Rank) -> None:
    """It prints each one once, the cause last. Hooks that the script adds are still called."""
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: Any) -> None:
        if id(error) != rank.reported:
            previous(kind, error, frames)

    sys.excepthook = hook
    rank.calls_excepthook = True
