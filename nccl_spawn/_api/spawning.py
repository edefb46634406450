"""Starts a rank of start() or run() as a plain multiprocessing.Process."""

import io
import multiprocessing
import operator
import os
import pickle
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from multiprocessing import reduction
from typing import TYPE_CHECKING, Any

from .._protocol.messages import Spec
from .._protocol.pickled_calls import Deferred, by_name
from .._protocol.settings import check_working_folder
from .._supervisor.rank_process import Exit, RankProcess, Started
from .._system.descriptors import file_holding
from .._system.interpreter import PACKAGE_ROOT
from .._system.terminal import owns_terminal
from .._system.tree import Marker

if TYPE_CHECKING:
    from .warm import Warm

# Process.start() polls every child. Two threads that poll one child at once can lose its status.
_children_lock = threading.Lock()
_ONLY_FROM_MODULES = (
    "fn must be defined at the top level of a module. "
    "nccl_spawn.run also takes lambdas, closures and what a notebook or prompt defines."
)


def _new_lock() -> None:
    global _children_lock
    _children_lock = threading.Lock()


os.register_at_fork(after_in_child=_new_lock)


class _Name(str):
    """A process name that makes its process a rank when it is unpickled.

    The name is the one thing that multiprocessing unpickles before it imports the user's
    `__main__` again. That import takes seconds and may start processes.
    """

    begin: Callable[[], Deferred] | None

    def __reduce__(self) -> Any:
        begin, self.begin = self.begin, None
        if begin is None:
            return str, (str(self),)
        # The caller's sys.path has not been applied yet, and replaces this addition.
        find_us = Deferred(exec, f"import sys; sys.path.append({PACKAGE_ROOT!r})", {})
        return operator.getitem, ((str(self), find_us, begin()), 0)


class _Payload:
    """The function and its arguments, passed in a file.

    Through multiprocessing's pipe, more than 64 KB would block the launch until that rank had
    finished its imports, so ranks would start one by one.
    """

    def __init__(self, call: tuple[object, object], by_value: bool) -> None:
        self._call, self._by_value = call, by_value
        self.fd: int | None = None

    def __reduce__(self) -> Any:
        buffer = io.BytesIO()
        try:
            if self._by_value:
                from .closures import ClosurePickler

                ClosurePickler(buffer).dump_call(*self._call)
            else:
                reduction.ForkingPickler(buffer).dump(self._call)
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            advice = "" if self._by_value else f" {_ONLY_FROM_MODULES}"
            raise pickle.PicklingError(
                f"cannot send fn and args to the ranks: {error}.{advice}"
            ) from error
        self.fd = file_holding(buffer.getbuffer())
        return by_name("_rank.function.load"), (reduction.DupFd(self.fd),)


def _begin_forked(spec: Spec, rank: RankProcess, *arguments: Any) -> None:
    rank.leave_to_rank()
    entry = import_module("nccl_spawn._rank.function")  # by name: we import no code of the rank's
    entry.begin(spec, rank.fds, "fork")
    entry.main(*arguments)


def _semaphore_prefix(marker: Marker) -> str:
    return f"mp-{marker.value:x}"


def _check_importable(function: object) -> None:
    """It would pickle, by name, and then be missing in every rank."""
    main, function = sys.modules["__main__"], getattr(function, "func", function)
    has_source = getattr(main, "__spec__", None) or os.path.isfile(getattr(main, "__file__", ""))
    if getattr(function, "__module__", None) == "__main__" and not has_source:
        raise pickle.PicklingError(
            f"cannot send fn to the ranks: it is defined interactively. {_ONLY_FROM_MODULES}"
        )


class Spawner:
    def __init__(
        self,
        call: tuple[object, object],
        method: str | None,
        daemon: bool,
        collect: bool,
        warm: "Warm | None" = None,
    ) -> None:
        self._context: Any = multiprocessing.get_context(method)
        self._method = self._context.get_start_method()
        if self._method != "fork":  # multiprocessing tells each rank where to work
            check_working_folder()
        if self._method != "fork" and not collect:
            _check_importable(call[0])
        self._call, self._daemon, self.collects = call, daemon, collect
        self._warm = warm
        self.processes: list[Any] = []

    def start(self, spec: Spec, rank: RankProcess) -> Started:
        stdin = spec.local_rank == 0 and owns_terminal()
        options = self.collects, stdin, "/" + _semaphore_prefix(spec.marker)
        payload = _Payload(self._call, by_value=self.collects)
        if self._method == "fork":
            target, arguments = _begin_forked, (spec, rank, self._call, *options)
            process = self._context.Process(target=target, args=arguments, daemon=self._daemon)
        else:
            process = self._context.Process(
                target=by_name("_rank.function.main"), args=(payload, *options), daemon=self._daemon
            )
            process.name = _Name(process.name)
            process.name.begin = lambda: Deferred(
                by_name("_rank.function.begin_while_unpickling"),
                spec,
                [reduction.DupFd(fd) for fd in rank.fds],
                self._warm.method if self._warm else self._method,
                not self.collects,
            )
        try:
            if self._warm:
                return self._warm.fork(process, rank.fds.tether)
            with _children_lock:
                process.start()
        finally:
            if payload.fd is not None:
                os.close(payload.fd)
        process.name = str(process.name)
        self.processes.append(process)
        return Started(process.pid, lambda: self._poll(process))

    def _poll(self, process: Any) -> Exit | None:
        if not _children_lock.acquire(blocking=False):
            return None
        try:
            peak, popen = None, process._popen
            if popen is None:  # the caller has joined and closed it
                return None
            if self._method != "forkserver" and popen.returncode is None:
                with suppress(ChildProcessError):
                    pid, status, usage = os.wait4(process.pid, os.WNOHANG)
                    if pid:
                        popen.returncode = os.waitstatus_to_exitcode(status)
                        peak = 1024 * usage.ru_maxrss
            return None if process.is_alive() else Exit(popen.returncode, peak)
        finally:
            _children_lock.release()


def remove_semaphores(marker: Marker) -> None:
    """Killed ranks leave theirs with the caller's resource tracker, until the caller exits."""
    with suppress(OSError):
        for name in os.listdir("/dev/shm"):
            if name.startswith("sem." + _semaphore_prefix(marker)):
                from multiprocessing import resource_tracker

                os.unlink(f"/dev/shm/{name}")
                # The tracker complains both of a name that is gone and of one that it never had.
                resource_tracker.register("/" + name[4:], "semaphore")
                resource_tracker.unregister("/" + name[4:], "semaphore")
