"""Imports modules for ranks that are yet to be forked, and checks that they can be."""

import os
import sys
import threading
from collections.abc import Iterable
from importlib import import_module
from types import ModuleType

from ..._rank.groups import communicators
from ..._system.process import Process


class Refused(Exception):
    pass


def import_all(modules: Iterable[str]) -> None:
    for name in modules:
        try:
            import_module(name)
        except BaseException as error:
            raise Refused(f"importing {name} failed: {type(error).__name__}: {error}") from None


def loaded_files() -> tuple[str, ...]:
    # Not getattr, which would load a lazy module.
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    files = (object.__getattribute__(each, "__dict__").get("__file__") for each in modules)
    return tuple(os.path.abspath(file) for file in files if isinstance(file, str))


def why_fork_is_unsafe() -> str:
    cuda = sys.modules.get("torch.cuda")
    if (cuda and cuda.is_initialized()) or _cuda_driver_is_initialised():
        return "the import initialised CUDA, which a forked process cannot use"
    if communicators.groups():
        return "the import made a process group, which ranks cannot share"
    others = [each.name for each in threading.enumerate() if each is not threading.main_thread()]
    if others:
        return f"the import started threads, which a fork would lose: {', '.join(others)}"
    # Pools that survive a fork, such as OpenBLAS's, end their threads when one happens.
    if (child := os.fork()) == 0:
        os._exit(0)
    os.waitpid(child, 0)
    threads = map(int, os.listdir("/proc/self/task"))
    native = [Process.of(each).name() for each in threads if each != os.getpid()]
    if unsafe := [name for name in native if name and "jemalloc" not in name]:
        return (
            f"the import started {len(unsafe)} native threads, as a parallel torch operation does; "
            "a forked rank would hang waiting for them"
        )
    return ""


def _cuda_driver_is_initialised() -> bool:
    """torch.cuda.is_available() is enough for that, and torch does not record it."""
    import ctypes

    try:
        driver = ctypes.CDLL("libcuda.so.1", mode=os.RTLD_NOLOAD)
        return bool(driver.cuDeviceGetCount(ctypes.byref(ctypes.c_int())) == 0)
    except (OSError, AttributeError):
        return False
