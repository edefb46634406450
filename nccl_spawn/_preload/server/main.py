"""The fork server's life: it carries out its owner's orders, and ends with its owner."""

import atexit
import os
import pickle
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any, NoReturn

from ..._protocol.channel import Channel
from ..._rank import current
from ..._rank.patches import last_collection, on_import
from ..._system.lifeline import Lifeline
from ..._system.signals import PASSED, STOPS
from ..._system.titles import set_title
from ..orders import Answer, Begin, ForkRank, Load, Reap
from . import imports
from .patches import random_seeds, read_files

Orders = Iterator[tuple[object, Channel]]


def main() -> NoReturn:
    channel = Channel(int(sys.argv[1]))
    begin, reply = _next_order(channel) or os._exit(1)
    assert isinstance(begin, Begin)
    reply.close()
    if not begin.owner.stat():
        os._exit(1)
    set_title("preload", begin.command)
    lifeline = Lifeline(begin.owner, channel.fd)
    orders = _orders(channel, lifeline)
    preloaded = last_collection.Preloaded()
    in_each_rank = _load(orders)
    on_import.install()  # once, and not in each rank
    preloaded.freeze()
    # A signal to every pid must not take the ranks' statuses with it. Ranks unblock their own.
    signal.pthread_sigmask(signal.SIG_BLOCK, (*STOPS, *PASSED))
    if signal.getsignal(signal.SIGCHLD) == signal.SIG_IGN:  # nor must this
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    for order, reply in orders:
        if isinstance(order, Reap):
            _reap(order.pid, reply)
        elif isinstance(order, ForkRank) and _fork(order.as_orphan, reply):
            channel.close()
            lifeline.close()
            order.traits.take_on()
            for prepare in in_each_rank:
                prepare()
            fds = _take_over(reply)
            pickle.loads(order.entry)(fds)
        reply.close()
    if begin.runs_exit_handlers:
        atexit._run_exitfuncs()
    os._exit(0)


def _next_order(channel: Channel) -> tuple[object, Channel] | None:
    for order in channel.receive():
        return order, Channel(channel.received_fds.pop())
    return None


def _orders(channel: Channel, lifeline: Lifeline) -> Orders:
    while not channel.ended and lifeline.wait():
        if asked := _next_order(channel):
            yield asked


def _load(orders: Orders) -> list[Callable[[], None]]:
    """Carry out the orders up to Settle. Return what each new rank must call."""
    in_each_rank, refusal = [read_files.reopen], ""
    with random_seeds.watching() as renew_seeds:
        for order, reply in orders:
            if not isinstance(order, Load):
                break
            reply.close()
            try:
                if not refusal and (prepare := pickle.loads(order.call)):
                    in_each_rank.append(prepare)
            except imports.Refused as error:
                refusal = str(error)
        else:
            os._exit(0)
    current.flush_streams()
    reply.send(Answer(refusal or imports.why_fork_is_unsafe(), files=imports.loaded_files()))
    reply.close()
    return [*in_each_rank, renew_seeds]


def _reap(pid: int, reply: Channel) -> None:
    with suppress(ChildProcessError):
        pid, status, usage = os.wait4(pid, os.WNOHANG)
        reply.send((os.waitstatus_to_exitcode(status), 1024 * usage.ru_maxrss) if pid else None)


def _fork(as_orphan: bool, reply: Channel) -> bool:
    """True in the rank."""
    try:
        if (pid := _fork_orphan() if as_orphan else os.fork()) == 0:
            return True
        reply.send(Answer(pid=pid))
    except OSError as error:
        reply.send(Answer(str(error)))
    return False


def _fork_orphan() -> int:
    """As os.fork, but through a child that has ended by the time this returns in the server."""
    read_end, write_end = os.pipe()
    with open(read_end, "rb", 0) as news, open(write_end, "wb", 0) as telling:
        if (middle := os.fork()) == 0:
            try:
                if (pid := os.fork()) == 0:
                    return 0
                telling.write(b"%d" % pid)
            except OSError as error:
                telling.write(str(error).encode())
            os._exit(0)
        os.waitpid(middle, 0)
        telling.close()
        if not (told := news.read(1000)).isdigit():
            raise OSError(told.decode() or "the new rank died at once")
    return int(told)


def _take_over(channel: Channel) -> list[int]:
    """Receive the rank's descriptors, and put its standard streams in place."""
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
    return fds
