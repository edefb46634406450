"""Ends process groups without hanging: inside destroy_process_group, at exit and on request."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FunctionType
from typing import Any

from .._protocol.messages import Aborted, Teardown, Unwinding
from .._system.signals import background
from . import communicators, failures, sockets, watchdog
from . import current as state
from .current import Rank, warn
from .patches import signal_handlers as interrupts

_HOOK = "_nccl_spawn_destroy"


def hook_destroy(c10d: Any) -> None:
    """Route destroy_process_group through us, even where it was already imported by name.

    Rebinding the name would miss those imports, so the function keeps its identity and gets
    new code.
    """
    function = c10d.destroy_process_group
    if hasattr(c10d, _HOOK):
        return
    original = FunctionType(
        function.__code__, function.__globals__, None, function.__defaults__, function.__closure__
    )
    original.__kwdefaults__ = function.__kwdefaults__

    def destroy(group: Any = None, *args: Any, **kwargs: Any) -> None:
        _destroy(c10d, lambda: original(group, *args, **kwargs), group)

    setattr(c10d, _HOOK, destroy)
    if function.__closure__ is None and function.__globals__ is vars(c10d):
        function.__code__ = _destroy_process_group.__code__
    else:
        for module in (c10d, sys.modules["torch.distributed"]):
            vars(module)["destroy_process_group"] = destroy


def _destroy_process_group(*args: Any, **kwargs: Any) -> None:
    globals()["_nccl_spawn_destroy"](*args, **kwargs)  # runs with the globals of torch's module


def _destroy(c10d: Any, original: Callable[[], None], group: Any) -> None:
    rank = state.current
    whole = group is None or group is c10d.GroupMember.WORLD
    if (
        rank is None
        or rank.destroying
        or not any(whole or group is g for g in communicators.groups())
    ):
        original()
        return
    error = sys.exc_info()[1]
    failing = failures.is_failure(error) and not interrupts.is_ours(rank, error)
    if failing and error is not None and (not rank.unwinding or rank.unwinding[0] != id(error)):
        # Closing the group makes the peers fail, and they may well report before we do.
        rank.unwinding = id(error), failures.describe(error)
        rank.send(Unwinding(rank.unwinding[1]))
    with _destroying(rank, whole):
        # Draining waits for the whole GPU, so also for groups that stay in use.
        if whole or failing or rank.stopping:
            _drain(rank, failing)
        _close(communicators.groups() if whole else [group], original)
        if error is not None:
            rank.exit_due = rank.interrupt_due = False  # let the rest of the `finally` run
    if threading.get_ident() == rank.main_thread:
        interrupts.deliver(rank)


@contextmanager
def _destroying(rank: Rank, whole: bool) -> Iterator[None]:
    shields = threading.get_ident() == rank.main_thread and not rank.shielded
    if shields:
        rank.shielded = True
    rank.last_counts = communicators.counts()
    rank.destroying = whole
    rank.send(watchdog.progress(rank))
    rank.send(Teardown(True))
    try:
        yield
    finally:
        rank.send(Teardown(False))
        rank.destroying = False
        if shields:
            rank.shielded = False


def _drain(rank: Rank, failing: bool) -> None:
    """Wait for queued work here. Inside torch's destroy, the wait would also block an abort."""
    if not communicators.has_nccl(communicators.abortable(communicators.groups())):
        return
    deadline = time.monotonic() + rank.spec.abort_after
    rank.draining = True
    while communicators.gpu_busy(watchdog.TICK):
        if not communicators.abortable(communicators.groups()):
            break
        rank.channel.send(watchdog.progress(rank, waiting=True, busy=True), wait=False)
        # In a stop the supervisor decides, since it knows whether the peers can still come.
        if failing and not rank.stopping and time.monotonic() > deadline:
            watchdog.abort(rank)
    rank.draining = False
    rank.send(watchdog.progress(rank))


def _close(groups: list[Any], destroy: Callable[[], None]) -> None:
    # The backends are dropped last, when this returns, because they release the GIL to end their
    # threads. An older torch's group keeps it, and deadlocks with a Gloo thread freeing a tensor.
    backends = communicators.backends(groups)
    aborted = any(map(communicators.was_aborted, backends))
    communicators.end_what_destroy_leaves(groups)
    groups.clear()  # so that destroy drops the last reference to each, as it does without us
    rank = state.current
    communicators.join_aborts(rank.spec.shutdown_timeout if rank else 5)
    with communicators.without_graceful_shutdown() if aborted else nullcontext():
        destroy()


def _destroy_all() -> None:
    c10d = sys.modules.get(communicators.C10D)
    if c10d is not None and c10d.is_initialized():
        try:
            _close(communicators.groups(), c10d.destroy_process_group)
        except Exception as error:
            warn(f"could not shut down the process groups: {error}")


def at_exit(rank: Rank, failing: bool) -> None:
    """The supervisor bounds this: a peer may keep us waiting here while it does honest work."""
    rank.send(watchdog.progress(rank))
    rank.destroying = True
    rank.send(Teardown(True, final=True))
    _drain(rank, failing)
    if failing or rank.stopping:
        sockets.cut_gloo()
    _destroy_all()
    if communicators.aborted and communicators.join_aborts(0):
        rank.send(Aborted())


def shutdown(seconds: float) -> None:
    """End every communicator, within about `seconds`."""
    if communicators.C10D not in sys.modules:
        return
    deadline = time.monotonic() + seconds
    rank = state.current
    with _destroying(rank, whole=True) if rank else nullcontext():
        forgotten = communicators.forgotten_groups()
        nccl = communicators.has_nccl(communicators.abortable(communicators.groups() + forgotten))
        if nccl and communicators.gpu_busy(seconds / 2):
            watchdog.abort(None)
        communicators.end_what_destroy_leaves(set(forgotten) - set(communicators.groups()))
        closer = background("shutdown", _destroy_all)
        closer.join(max(0, deadline - time.monotonic()) * 0.9)
        sockets.cut_gloo()
        closer.join(max(0, deadline - time.monotonic()))
        if closer.is_alive() or not communicators.join_threads(deadline - time.monotonic()):
            warn(f"a communicator has not shut down after {seconds:g} s; going on without it")
