"""Time that does not count while this process is frozen.

The monotonic clock runs on through Ctrl-Z, `docker pause`, a scheduler's suspend and a paused
virtual machine. Nothing announces those, but a wait that returns far too late gives them away.
"""

from .pristine import time

_LATE = 0.5  # a busy machine rarely keeps us waiting longer


class Stopwatch:
    def __init__(self) -> None:
        self.elapsed = 0.0
        self._wall, self._cpu = time.monotonic(), time.process_time()

    def lap(self, slept: float | None) -> float:
        """Count the time since the last lap, and return how much of it was left out as frozen.

        `slept` is the longest that the caller meant to wait in that time. None: it had no limit.
        """
        wall, cpu = time.monotonic(), time.process_time()
        passed = wall - self._wall
        # While any of our threads ran, perhaps holding the GIL, we were not frozen.
        late = 0.0 if slept is None else passed - slept - (cpu - self._cpu)
        frozen = late if late > _LATE else 0.0
        self.elapsed += passed - frozen
        self._wall, self._cpu = wall, cpu
        return frozen
