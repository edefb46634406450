"""Does what exec of `python ...` does, in a fork that keeps the modules of the warm parent.

The process has its own descriptors, variables, path, streams, handlers, title and `__main__`, a
stack with no frame of ours, and the interpreter's true exit. It differs from a new Python in that
torch is loaded, /proc/PID/environ is the parent's, and the parent's modules and native libraries
are not unloaded. A test that depends on one of those is marked `cold`.
"""

import _posixsubprocess
import _thread
import atexit
import ctypes
import faulthandler
import gc
import io
import os
import re
import signal
import subprocess
import sys
import time
import weakref
from contextlib import contextmanager, suppress
from functools import partial
from itertools import takewhile
from operator import methodcaller
from pathlib import Path
from types import ModuleType
from unittest import mock

import setproctitle

_libc, _python = ctypes.CDLL(None), ctypes.pythonapi
_libc.fopen.restype = ctypes.c_void_p
_fork_exec = _posixsubprocess.fork_exec
_HOOK = Path(__file__).parents[2] / "nccl_spawn.pth"
_modules, _path, _exit_handlers = {}, [], []


@contextmanager
def warming_up():
    """Around the parent's imports. Each process begins as the parent is at their end."""
    register = atexit.register

    def noting(handler, /, *args, **keywords):
        if not re.match(r"torch\._(dynamo|subclasses)", str(handler.__module__)):  # slow logs
            _exit_handlers.append((handler, args, keywords))
        return register(handler, *args, **keywords)

    with mock.patch.dict(os.environ, SPT_NOENV="1"):
        setproctitle.getproctitle()  # it finds its room now
    with mock.patch.object(atexit, "register", noting):
        yield
    for finalizer in weakref.finalize._registry:
        finalizer.atexit = False
    _modules.update(sys.modules)
    _keep_for_ever(_modules)
    _path.extend(each for each in sys.path if each not in _listed_path())


def start(argv, environment, before, after=lambda: None, keep_fds=(), is_launcher=False):
    """Return the pid. The new process calls `before` as subprocess would, and `after` once set."""
    forked, pids = _thread.allocate_lock(), []

    def steps():
        forker = f"/proc/{os.getpid()}/task/{_thread.get_native_id()}"
        try:
            pids.append(os.fork())
        finally:
            forked.release()
        if pids[0]:
            return
        while os.path.exists(
            forker
        ):  # else its end would be the death that torch's ranks watch for
            time.sleep(0.0005)
        try:
            gc.freeze()  # a collected object of the parent's would close a descriptor by its number
            before()
            run = _replace_process(argv, environment, keep_fds)
            is_warm_below = is_launcher or "JOB_ALL_WARM" in environment
            _start_pythons_with(_warm_fork_exec if is_warm_below else _fork_exec)
            exec(_HOOK.read_text(), {})
            after()
        except BaseException:
            sys.excepthook(*sys.exc_info())
            os._exit(127)
        status = []
        yield partial(status.extend, map(methodcaller("__call__"), [run]))
        if getattr(sys, "last_type", None) is KeyboardInterrupt and status[0]:
            _libc["__cxa_atexit"](_libc["raise"], ctypes.c_void_p(signal.SIGINT), None)
        yield partial(_python.Py_Exit, abs(status[0]))

    # A new thread has an empty stack, and while each step runs the generator is not on it.
    forked.acquire()
    _thread.start_new_thread(list, (map(methodcaller("__call__"), steps()),))
    forked.acquire()
    return pids[0]


def _keep_for_ever(value):
    _python.Py_IncRef(ctypes.py_object(value))


def _listed_path():
    return [os.path.abspath(p) for p in os.environ.get("PYTHONPATH", "").split(os.pathsep) if p]


def _replace_process(argv, environment, keep_fds):
    """Return the call that runs the program."""
    last = next(reversed(_modules))
    newer = {name: sys.modules[name] for name in takewhile(last.__ne__, reversed(sys.modules))}
    _keep_for_ever([newer, sys.modules["__main__"], dict(vars(sys))])
    signal.set_wakeup_fd(-1)
    for fd in {*map(int, os.listdir("/proc/self/fd"))} - {0, 1, 2, *keep_fds}:
        with suppress(OSError):
            os.close(fd)
    for fd in keep_fds:
        os.set_inheritable(fd, True)
    _reset_signals()
    os.environ.clear()
    os.environ.update(environment)
    with open("/proc/self/comm", "r+b", buffering=0) as name:
        setproctitle.setproctitle(" ".join(argv))
        name.write(os.fsencode(os.path.basename(sys.executable)))
    _reset_modules(newer)
    _reset_exit()
    sys.orig_argv, words = argv, argv[1:]
    flags = subprocess._args_from_interpreter_flags()  # a fork has those that are passed on to it
    if words[: len(flags)] == flags:
        del words[: len(flags)]
    if is_unbuffered := words[0] == "-u":
        del words[0]
    _reset_streams(is_unbuffered)
    return _program(*words)


def _reset_signals():
    faulthandler.disable()
    for signum in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        if callable(signal.getsignal(signum)):
            signal.signal(signum, signal.SIG_DFL)
    if signal.getsignal(signal.SIGINT) == signal.SIG_DFL:
        signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGPIPE, signal.SIG_IGN)


def _reset_modules(newer):
    for name in newer:
        if name.partition(".")[0] not in ("torch", "numpy"):  # which cannot be imported twice
            parent, _, last = name.rpartition(".")
            if vars(_modules.get(parent, _modules["__main__"])).get(last) is sys.modules.pop(name):
                delattr(_modules[parent], last)
    sys.modules["__main__"] = sys.modules["__mp_main__"] = ModuleType("__main__")
    sys.path_importer_cache.clear()
    sys.modules["multiprocessing.resource_tracker"]._resource_tracker.__init__()
    sys.modules["multiprocessing"].set_start_method(None, force=True)
    sys.modules["torch.multiprocessing.reductions"].shared_cache.clear()
    sys.modules["tempfile"].tempdir = None
    sys.modules["torch"].default_generator.seed()
    if numpy := sys.modules.get("numpy.random"):
        numpy.mtrand._rand.__init__()


class _SparesTheParentsModules:
    """Unloading them would be most of a job's cost. The process groups still go as they would."""

    def __del__(self):
        for name in _modules.keys() - {"__main__", "torch.distributed.distributed_c10d"}:
            sys.modules.pop(name, None)


def _reset_exit():
    sys.__interactivehook__ = _SparesTheParentsModules()  # Python drops it just before the modules
    atexit._clear()
    for handler, args, keywords in _exit_handlers:
        atexit.register(handler, *args, **keywords)
    # Exit handlers run last first, so these two leave out only those of the parent's libraries.
    _libc.on_exit(_libc._exit, None)
    _libc["__cxa_atexit"](_libc.fflush, None, None)


def _reset_streams(is_unbuffered):
    for fd, name in enumerate(["stdin", "stdout", "stderr"]):
        is_raw = is_unbuffered and fd > 0
        binary = open(fd, "wb" if fd else "rb", 0 if is_raw else -1, closefd=False)  # noqa: SIM115
        text = io.TextIOWrapper(
            binary,
            errors="backslashreplace" if fd == 2 else sys.__stdin__.errors,
            line_buffering=not is_unbuffered and (fd == 2 or binary.isatty()),
            write_through=is_unbuffered,
        )
        vars(sys).update({name: text, f"__{name}__": text})


def _program(first, *rest):
    if first == "-c":
        sys.argv, folder = ["-c", *rest[1:]], ""
        run = partial(_python.PyRun_SimpleString, os.fsencode(rest[0]))
    elif first == "-m":
        sys.argv, folder = ["-m", *rest[1:]], os.getcwd()
        code = f"__import__('runpy')._run_module_as_main({rest[0]!r})"
        run = partial(_python.PyRun_SimpleString, code.encode())
    else:
        sys.argv, folder = [first, *rest], os.path.dirname(os.path.realpath(first))
        path = os.fsencode(os.path.abspath(first))
        run = partial(_python.PyRun_SimpleFileEx, ctypes.c_void_p(_libc.fopen(path, b"r")), path, 1)
    sys.path[:] = [folder, *_listed_path(), *_path]
    return run


def _start_pythons_with(fork_exec):
    _posixsubprocess.fork_exec = subprocess._fork_exec = fork_exec


def _warm_fork_exec(*arguments):
    """Stands in for the function below subprocess and multiprocessing's spawn."""
    argv, _, _, keep_fds, folder, variables, *pipes = arguments[:12]
    words = list(map(os.fsdecode, argv))
    is_helper = words[1:2] == ["-S"] or re.search("resource_tracker|forkserver import", str(words))
    if words[0] != sys.executable or is_helper:
        return _fork_exec(*arguments)
    error_pipe, starts_session = arguments[13], arguments[15]

    def before():
        for number, fd in enumerate([pipes[0], pipes[3], pipes[5]]):
            if fd >= 0:
                os.dup2(fd, number)
        if folder:
            os.chdir(folder)
        if starts_session:
            os.setsid()
        for preexec_fn in filter(callable, arguments[16:]):
            preexec_fn()

    listed = (os.fsdecode(each).split("=", 1) for each in variables or ())
    environment = dict(os.environ if variables is None else listed)
    return start(words, environment, before, keep_fds=set(keep_fds) - {error_pipe})
