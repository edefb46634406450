"""The process behind --preload: imports the modules once, then forks each rank."""

import gc
import os
import sys
import threading
from importlib import import_module
from types import ModuleType
from typing import Any

from .._protocol.channel import Channel
from .._protocol.messages import Forked, RankFds, Script, Spec
from .._protocol.settings import ROOM
from .._system.lifeline import Lifeline
from .._system.process import Process
from .._system.titles import set_title
from . import communicators, script
from .patches import listed_environment, random_seeds


def main() -> None:
    channel = Channel(int(sys.argv[1]))
    order: Any = next(channel.receive(), None)
    supervisor, command, program, modules = order
    if not supervisor.stat():
        os._exit(1)
    set_title("preload", command)
    del os.environ[ROOM[0]]
    script.prepare_path(program)
    sys.argv = list(program.argv)
    refusal = _import(modules) or _why_fork_is_unsafe()
    channel.send(Forked(refusal=refusal, files=_loaded_files()))
    # Else each rank's collector touches, and so copies, the pages of every imported object.
    gc.freeze()
    lifeline = Lifeline(supervisor, channel.fd)
    while not refusal and not channel.ended and lifeline.wait():
        for spec in channel.receive():
            assert isinstance(spec, Spec)
            fds, channel.received_fds = channel.received_fds, []
            if _fork_orphan(channel, spec):
                channel.close()
                lifeline.close()
                _become_rank(spec, program, fds)
            for fd in fds:
                os.close(fd)
    os._exit(0)  # the modules' exit handlers belong to the ranks


def _import(modules: list[str]) -> str:
    for name in modules:
        try:
            import_module(name)
        except BaseException as error:
            return f"importing {name} failed: {type(error).__name__}: {error}"
    return ""


def _loaded_files() -> tuple[str, ...]:
    # Not getattr, which would load a lazy module.
    modules = [each for each in list(sys.modules.values()) if issubclass(type(each), ModuleType)]
    files = (object.__getattribute__(each, "__dict__").get("__file__") for each in modules)
    return tuple(os.path.abspath(file) for file in files if isinstance(file, str))


def _why_fork_is_unsafe() -> str:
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


def _fork_orphan(channel: Channel, spec: Spec) -> bool:
    """Fork twice, so that the supervisor, a subreaper, becomes the parent. True in the rank."""
    read_end, write_end = os.pipe()
    try:
        if (middle := os.fork()) == 0:
            try:
                if os.fork() == 0:
                    os.setsid()
                    spec.marker.apply()
                    os.write(write_end, str(os.getpid()).encode())
                    return True
            except OSError as error:
                os.write(write_end, str(error).encode())
            os._exit(0)
        os.waitpid(middle, 0)
        os.close(write_end)
        write_end = -1
        answer = os.read(read_end, 1000).decode() or "the new rank died at once"
    except OSError as error:
        answer = str(error)
    finally:
        os.close(read_end)
        if write_end >= 0:
            os.close(write_end)
    channel.send(Forked(int(answer)) if answer.isdigit() else Forked(refusal=answer))
    return False


def _become_rank(spec: Spec, program: Script, fds: list[int]) -> None:
    *own, stdin, stdout, stderr = fds
    for number, fd in enumerate((stdin, stdout, stderr)):
        os.dup2(fd, number)
        os.close(fd)
    random_seeds.renew()
    listed_environment.install(spec.environment)
    script.run(spec, program, RankFds(*own), add_path=False)
