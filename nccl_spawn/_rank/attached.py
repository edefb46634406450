"""The entry point of a rank that a wrapper or another launcher has started."""

import os
import threading
from functools import partial

from .._protocol import door
from .._protocol.messages import Ended, Failure, Knock, RankFds, Seated
from .._system import collector
from .._system.pristine import time
from .._system.process import Process

with collector.paused():
    from . import current, life
    from .current import CurrentRank
    from .patches.script_end import ScriptEnd


def ask(address: door.Address, knock: Knock) -> None:
    """If the supervisor says no, or nothing, the process goes on as it is."""
    if threading.current_thread() is not threading.main_thread():  # which alone can set handlers
        return
    if (rank := current.rank) is None:
        _attach(address, knock)
    elif rank.origin == "attached":
        rank.send_and_wait(knock, door.PATIENCE)


def _attach(address: door.Address, knock: Knock) -> None:
    answer, fds, pid = door.ask(address, knock)
    spec = answer.spec if isinstance(answer, Seated) else None
    # In a pid namespace of its own we could not watch the supervisor.
    if not (spec and len(fds) == len(RankFds._fields) and spec.supervisor == Process.of(pid)):
        for fd in fds:
            os.close(fd)
        return
    end = ScriptEnd()
    rank = life.begin(spec, RankFds(*fds), "attached")
    end.install(partial(_on_end, rank), partial(_on_exit_now, rank))
    rank.pending.is_over, rank.pending.on_raise = end.has_ended, end.note
    rank.pending.shielded = False
    rank.pending.deliver()


def _on_end(rank: CurrentRank, error: BaseException | None) -> None:
    rank.pending.shielded, rank.pending.is_over = True, bool
    life.end_attached(rank, error)


def _on_exit_now(rank: CurrentRank, code: int) -> None:
    if not rank.ended:
        rank.pending.shielded = rank.ended = True
        rank.send(Ended(Failure(time.monotonic(), code, f"exit code {code}") if code else None))
