"""The warm process behind run(preload=) and pytest's marker: imports once, then forks each rank."""

import atexit
import gc
import os
import pickle
import signal
import sys
from collections.abc import Callable
from contextlib import suppress
from multiprocessing import resource_tracker, spawn
from typing import Any, NoReturn

from .._protocol.channel import Channel
from .._protocol.messages import Forked
from .._protocol.warm_orders import Reap, WarmUp
from .._system.lifeline import Lifeline
from .._system.signals import PASSED, STOPS
from .._system.titles import set_title
from . import current, preloading
from .patches import random_seeds, read_files

# What every rank would import for itself.
_OUR_OWN = [f"{__package__}.{name}" for name in ("function", "captured", "results")]
_OUR_OWN += ["multiprocessing.util"]
_inherited: list[int] = []


class Inherited:
    """What a descriptor unpickles as."""

    def __init__(self, index: int) -> None:
        self._index = index

    def detach(self) -> int:
        return _inherited[self._index]


def main() -> NoReturn:
    channel = Channel(int(sys.argv[1]))
    order, reply = _next_order(channel) or os._exit(1)
    assert isinstance(order, WarmUp)
    if not order.owner.stat():
        os._exit(1)
    set_title("preload", order.command)
    sys.path[:], sys.argv = order.path, order.argv
    in_new_rank: Callable[[], None] = random_seeds.renew
    refusal = preloading.import_all([*_OUR_OWN, *order.modules])
    if order.prepare and not refusal:
        in_new_rank = pickle.loads(order.prepare)()
    current.flush_streams()
    reply.send(
        Forked(refusal=refusal or preloading.why_fork_is_unsafe(), files=preloading.loaded_files())
    )
    reply.close()
    gc.freeze()  # else each rank's collector copies the pages of every imported object
    if reply_to_rank := _serve(channel, Lifeline(order.owner, channel.fd)):
        read_files.reopen()
        in_new_rank()
        code = _become_rank(reply_to_rank)
        if order.prepare:  # a test's rank has run its exit handlers, and need not unload modules
            os._exit(code)
        sys.exit(code)
    if order.prepare:  # else the exit handlers belong to the ranks
        atexit._run_exitfuncs()
    os._exit(0)


def _next_order(channel: Channel) -> tuple[object, Channel] | None:
    for order in channel.receive():
        return order, Channel(channel.received_fds.pop())
    return None


def _serve(channel: Channel, lifeline: Lifeline) -> Channel | None:
    """Returns in each new rank, with its socket, and at the end with none."""
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # statuses would be lost
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    while not channel.ended and lifeline.wait():
        if asked := _next_order(channel):
            order, reply = asked
            if isinstance(order, Reap):
                with suppress(ChildProcessError):
                    pid, status, usage = os.wait4(order.pid, os.WNOHANG)
                    code = os.waitstatus_to_exitcode(status)
                    reply.send((code, 1024 * usage.ru_maxrss) if pid else None)
            elif _fork(reply):
                channel.close()
                lifeline.close()
                return reply
            reply.close()
    return None


def _fork(reply: Channel) -> bool:
    """True in the rank, which unblocks its signals when it can handle them."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, (*STOPS, *PASSED))
    try:
        if (pid := os.fork()) == 0:
            return True
        reply.send(Forked(pid))
    except OSError as error:
        reply.send(Forked(refusal=str(error)))
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)
    return False


def _become_rank(channel: Channel) -> int:
    streams = None
    while streams is None:
        if channel.ended:
            os._exit(1)
        channel.wait(1)
        handover: Any
        for handover in channel.receive():
            streams = handover.streams
    channel.close()
    fds = channel.received_fds
    for number in reversed(streams):
        os.dup2(fds[-1], number)
        os.close(fds.pop())
    *_inherited[:], data, sentinel, tracker = fds
    resource_tracker._resource_tracker._fd = tracker  # type: ignore[attr-defined]
    return spawn._main(data, sentinel)
