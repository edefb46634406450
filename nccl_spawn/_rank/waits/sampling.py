"""Tallies how the main thread spends its time: waiting for its peers, or at which line."""

import os
from collections import defaultdict
from functools import lru_cache
from types import FrameType

from ..._protocol import frames
from ..._protocol.groups import Counts
from ..._protocol.messages import IN_LOADER, Tally
from ..._system import process
from ..._system.pristine import time
from ..._system.threads import tops_of_others
from . import blocking, calls, ledger, other_threads

WINDOW = 10.0  # seconds, on the clock that nodes share
_EVERY = 0.2  # waking up is most of the cost
_PLACES = 5
_LONG = 1.0
_LONGEST_GAP = 2.0  # after that the job has most likely been paused


class Sampler:
    def __init__(self, main_thread: int) -> None:
        self._main = main_thread
        self._at = self.due = float("inf")
        self._window, self._phase = 0, 0.0
        self._counts: Counts = {}
        self._messages = 0
        self.is_in_a_long_step = False  # of which half the samples tell nearly as much
        self._clear()

    def _clear(self) -> None:
        self._samples, self._seconds = 0, 0.0
        self._places: dict[str, float] = defaultdict(float)
        self._waits: list[float] = []
        self._operation: object = None  # that of the last of those

    def keep_on(self, is_on: bool, now: float) -> None:
        if is_on != (self.due < float("inf")):
            self._at, self.due = now, now if is_on else float("inf")

    def sample(self, now: float) -> None:
        """It stands for the time since the last, as a garbage collection may have kept us out."""
        seconds, self._at = min(now - self._at, _LONGEST_GAP), now
        # Uneven pauses, so that we never keep pace with the steps.
        self._phase = (self._phase + 0.618034) % 1
        self.due = now + _EVERY * (1 + self.is_in_a_long_step) * (0.5 + self._phase)
        self._samples, self._seconds = self._samples + 1, self._seconds + seconds
        if (top := tops_of_others().get(self._main)) is None:
            return
        has_nccl = ledger.has_nccl()
        if has_nccl and frames.module_of(top).startswith("torch.autograd"):
            top = _in_a_hook(self._main) or top
        if not _is_waiting(top, has_nccl):
            self._places[_place(top)] += seconds
            return
        operation = ledger.position()
        if operation != self._operation or not self._waits:
            self._waits.append(0.0)
        self._operation = operation
        self._waits[-1] += seconds

    def take_if_due(self) -> Tally | None:
        if (window := int(time.time() // WINDOW)) == self._window:
            return None
        books = ledger.books()
        counts = {book.key: ledger.collectives(book) for book in books if book.key}
        messages = sum(n for b in books for routes in b.messages.values() for n in routes.values())
        used = frozenset(key for key, count in counts.items() if count > self._counts.get(key, 0))
        places = sorted(self._places.items(), key=lambda pair: -pair[1])[:_PLACES]
        tally = Tally(
            window,
            self._samples,
            self._seconds,
            sum(self._waits),
            tuple(each for each in self._waits if each >= _LONG),
            dict(places),
            used,
            messages > self._messages,
        )
        self._window, self._counts, self._messages = window, counts, messages
        self._clear()
        return tally if tally.samples else None


def _is_waiting(top: FrameType, has_nccl: bool) -> bool:
    if top.f_code in calls.codes:
        return True
    if has_nccl:
        return blocking.is_at_a_read(top)
    # Native code computes too, as in backward.
    is_native = blocking.may_communicate(top)
    return is_native and process.stat_fields(os.getpid(), f"task/{os.getpid()}/stat")[0] == b"S"


def _in_a_hook(main_thread: int) -> FrameType | None:
    """Backward on a GPU runs on a thread of autograd's."""
    tops = other_threads.tops(main_thread).items()
    return next((top for ident, top in tops if not ledger.is_beside_the_step(ident)), None)


def _place(top: FrameType) -> str:
    """The innermost line of the script's own. Cold code is slow, so little of it runs here."""
    frame: FrameType | None = top
    mark = ""
    while frame and not (name := _own_name(frame.f_code.co_filename)):
        mark = IN_LOADER if frame.f_code.co_name == "_try_get_data" else mark
        frame = frame.f_back
    return f"{name}:{frame.f_lineno}{mark}" if frame else frames.where(frames.stack_of(top)) + mark


@lru_cache(maxsize=1024)
def _own_name(file: str) -> str:
    return os.path.basename(file) if frames.is_own_file(file) else ""
