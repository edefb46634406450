"""Puts off what would tear the save or the update that the main thread is in.

A closure, which under Lightning is the whole training step, is interrupted at once under torch's
own optimizers, since no weight has changed yet. Under LBFGS or another library's the step ends
first, unless it is stuck in a collective.
"""

import sys
from collections.abc import Callable
from types import FrameType

from ..._protocol.frames import module_of, outwards
from ..saves import wrong_values
from ..saves.in_progress import InProgress, has_returned

WatchReturn = Callable[[FrameType, Callable[[FrameType], None]], None]


class Postponed:
    def __init__(self, watch_return: WatchReturn, on_return: Callable[[FrameType], None]) -> None:
        self._watch_return, self._on_return = watch_return, on_return
        self._update: wrong_values.WatchedUpdate | None = None
        self.steps: list[Callable[[], object]] = []  # of the user's handlers

    def until_end_of(self, call: InProgress) -> None:
        # With a closure it is cut short between two updates, as in a long LBFGS.
        is_new = self._update is None or call.frame is not self._update.frame
        if call.optimizer is not None and not call.has_closure and is_new:
            self._update = wrong_values.WatchedUpdate(call)
        self._watch_return(call.frame, self._on_leaving)

    def run_steps(self) -> None:
        while self.steps:
            self.steps.pop(0)()

    def _on_leaving(self, frame: FrameType) -> None:
        if self._update and self._update.frame is frame:
            self._update.on_left()
        self.run_steps()
        # Else ours would take the place of the call's own error. The next nudge raises it.
        if has_returned(frame):
            self._on_return(frame)


def abandon_save() -> None:
    """Call before raising. np.savez would close its half of an archive so that it loads."""
    for frame in outwards(sys._getframe()):
        is_savez = frame.f_code.co_name == "_savez" and module_of(frame).startswith("numpy.")
        if is_savez and (archive := frame.f_locals.get("zipf")):
            archive._write_end_record = lambda: None
