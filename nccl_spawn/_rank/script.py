"""The entry point of a rank under the command line: runs the script as `python script.py` does."""

import builtins
import os
import sys
from importlib.machinery import SourceFileLoader, SourcelessFileLoader
from types import ModuleType
from typing import Any, NoReturn

from .._system import collector

with collector.paused():
    from .._protocol.channel import Channel
    from .._protocol.messages import RankFds, Script, Spec
    from . import current, life
    from .patches import excepthook, import_times


def main() -> NoReturn:
    fds = RankFds(*map(int, sys.argv[1 : 1 + len(RankFds._fields)]))
    channel = Channel(fds.channel)
    order: Any = next(channel.receive(), None)  # sent before this process was started
    channel.detach()
    spec, script = order
    run(spec, script, fds, add_path=True)


def run(spec: Spec, script: Script, fds: RankFds, add_path: bool) -> NoReturn:
    rank = life.begin(spec, fds, "script")
    excepthook.install(rank)
    if spec.times_imports:
        import_times.install(lambda news: current.rank and rank.send(news, wait=False))
    if add_path:
        prepare_path(script)
    life.run_users_code(rank, lambda: _execute(script))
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
