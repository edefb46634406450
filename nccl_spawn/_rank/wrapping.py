"""For a rank that a stop finds waiting for the processes that do its work.

Under torch a fatal signal ends such a wrapper at once. Ours raises, and clean-up such as
`finally: child.kill()` would cut the child's save short. So the exception waits for the supervisor.
"""

import os
import sys
from contextlib import suppress
from types import FrameType
from typing import Any, Literal

from .._protocol.frames import module_of, outwards
from .._protocol.messages import Awaits
from .._system.pristine import select
from . import current

_SUBPROCESS = ("subprocess", "gevent.subprocess", "eventlet.green.subprocess")
_SPAWN = "torch.multiprocessing.spawn"
_Calls = dict[tuple[str, str], FrameType]


def let_children_stop() -> None:
    """Call on the main thread, before raising."""
    rank, calls = current.rank, _calls(sys._getframe(), _suspended_script())
    awaits = _awaited(calls)
    if rank is None or awaits is None:
        return
    rank.may_raise = False
    if not rank.send(awaits):
        return
    pipes, output = select.poll(), _unread_pipes(calls)
    for fd in output:
        pipes.register(fd, select.POLLIN)
    while not rank.may_raise and not rank.released.is_set:
        for fd, _ in pipes.poll(5):
            with suppress(OSError):
                if data := os.read(fd, 1 << 16):
                    output[fd].append(data)
                else:
                    pipes.unregister(fd)


def name_children(reaction: Literal["handles", "cooperates"]) -> None:
    """Call on the main thread, as a signal comes that will not end its wait."""
    awaits = _awaited(_calls(sys._getframe(), _suspended_script()))
    if awaits and current.rank:
        current.rank.send(awaits._replace(reaction=reaction))


def behind_an_exception(top: FrameType | None) -> Awaits | None:
    """For the end of a `with Popen`. A child that was fed through a pipe may be writing a save."""
    frame = _calls(top).get(("subprocess", "__exit__"))
    known = frame.f_locals if frame else {}
    if known.get("exc_type") and known["self"].stdin is None:
        return Awaits(frozenset([known["self"].pid]), "one", "unwinds")
    return None


def _calls(*tops: FrameType | None) -> _Calls:
    found: _Calls = {}
    for top in tops:
        for frame in outwards(top):
            module = module_of(frame)
            key = "subprocess" if module in _SUBPROCESS else module, frame.f_code.co_name
            found.setdefault(key, frame)
    return found


def _suspended_script() -> FrameType | None:
    """Under gevent a handler runs in the hub, whose parent is the script."""
    running = getattr(sys.modules.get("greenlet"), "getcurrent", None)
    return getattr(running().parent, "gr_frame", None) if running else None


def _awaited(calls: _Calls) -> Awaits | None:
    def pids(*children: Any) -> frozenset[int]:
        return frozenset(child.pid for child in children if child and child.pid)

    if frame := calls.get((_SPAWN, "join")):
        return Awaits(pids(*frame.f_locals["self"].processes), "spawn", "raises")
    if frame := calls.get((_SPAWN, "start_processes")):  # on its way to the join
        latest = calls.get((_SPAWN, "start_process"), frame).f_locals.get("process")
        return Awaits(pids(*frame.f_locals.get("processes", ()), latest), "spawn", "raises")
    if frame := calls.get(("subprocess", "communicate")) or calls.get(("subprocess", "wait")):
        is_alone = ("subprocess", "run") in calls or ("subprocess", "call") in calls
        return Awaits(pids(frame.f_locals["self"]), "one" if is_alone else "each", "raises")
    frame = calls.get(("multiprocessing.process", "join"))
    if frame and frame.f_locals["timeout"] is None:  # a loader joins its workers with one
        return Awaits(pids(frame.f_locals["self"]), "each", "raises")
    return None


def _unread_pipes(calls: _Calls) -> dict[int, list[bytes]]:
    """Those that communicate() was reading, which would fill up, and what it has read so far."""
    if not (frame := calls.get(("subprocess", "communicate"))):
        return {}
    child = frame.f_locals["self"]
    kept = getattr(child, "_fileobj2output", {})  # of a single pipe, Python keeps nothing
    pipes = [pipe for pipe in (child.stdout, child.stderr) if pipe and not pipe.closed]
    return {pipe.fileno(): kept.get(pipe, []) for pipe in pipes}
