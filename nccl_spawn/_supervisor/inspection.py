"""Asks running ranks where they are."""

import os
import re
import select
import time
from collections.abc import Callable, Sequence

from .._policy.state import State
from .._protocol import messages as m
from .._report import stacks, wording
from .._system.process import read
from .._system.signals import DUMP
from .rank_process import Seat

_ANSWER_WAIT = 0.25
_DUMP_WAIT = 0.1


def inspect(seats: Sequence[Seat], read_messages: Callable[[Seat], None]) -> str:
    """Return a picture of the ranks, within 0.35 s."""
    waiting = {}
    poll = select.poll()
    for seat in seats:
        seat.stack = None
        if seat.main_thread is not None and seat.channel.send(m.Inspect(), wait=False):
            waiting[seat.channel.fd] = seat
            poll.register(seat.channel.fd, select.POLLIN)
    deadline = time.monotonic() + _ANSWER_WAIT
    while waiting and (left := deadline - time.monotonic()) > 0:
        for fd, _ in poll.poll(1000 * left):
            read_messages(seat := waiting[fd])
            if seat.stack or seat.channel.ended:
                poll.unregister(waiting.pop(fd).channel.fd)
    _dump(list(waiting.values()))
    silent = {seat.spec.rank for seat in waiting.values()}
    return stacks.picture({seat.spec.rank: seat.stack for seat in seats}, silent)


def _dump(seats: list[Seat]) -> None:
    """Use faulthandler, which needs no GIL. It is the second choice: it can crash a busy thread."""
    offsets = {seat: os.fstat(seat.dump_fd).st_size for seat in seats if _catches_dump(seat)}
    for seat in offsets:
        assert seat.process is not None
        seat.process.send(DUMP)
    if offsets:
        time.sleep(_DUMP_WAIT)
    for seat, offset in offsets.items():
        if frames := stacks.parse_dump(seat.dump(offset), seat.main_thread):
            seat.stack = m.Stack(frames, {})


def _catches_dump(seat: Seat) -> bool:
    """An interpreter that is exiting no longer does, and the signal would kill it."""
    status = read(seat.process.pid, "status") if seat.process else b""
    caught = re.search(rb"SigCgt:\s*(\w+)", status)
    return bool(caught and int(caught[1], 16) >> (DUMP - 1) & 1)


def notice(state: State, seats: Sequence[Seat]) -> str:
    places: dict[str, list[int]] = {}
    for seat in seats:
        place = state.ranks[seat.spec.local_rank].progress.where
        places.setdefault(f" at {wording.printable(place)}" if place else "", []).append(
            seat.spec.rank
        )
    who = ", ".join(wording.ranks(ranks) + place for place, ranks in places.items())
    assert state.stop is not None
    how = "A second Ctrl-C kills" if state.interrupt else "Ctrl-C twice kills"
    return f"waiting up to {state.stop.grace:g} s for {who}. {how} at once."
