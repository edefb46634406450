"""Waits until a descriptor is readable, an event is posted, or it is time."""

import os
import selectors
import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress

from .._policy.events import Event
from .._system.pristine import select, thread

Reader = Callable[[], Iterable[Event]]


def _selector() -> selectors.BaseSelector:
    """Not epoll: a forked child of the caller would share its registrations."""
    if threading.get_ident() != thread.get_ident():  # our thread will be a greenlet, and must yield
        kind: type[selectors.BaseSelector]
        kind = getattr(selectors, "PollSelector", selectors.SelectSelector)  # eventlet has none
        return kind()

    class Unpatched(selectors.PollSelector):  # gevent's poll is tied to the thread that made it
        _selector_cls = select.poll

    return Unpatched()


class Loop:
    def __init__(self) -> None:
        self._selector = _selector()
        self._inbox: deque[Event] = deque()
        self._woken = self.wake_fd = -1
        self._wake_lock = threading.RLock()

    def open(self) -> None:
        """Until then, and after close(), what is posted is kept but wakes nobody."""
        self._woken, self.wake_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        self.watch(self._woken, self._drain)

    def close(self) -> None:
        with self._wake_lock:
            fd, self.wake_fd = self.wake_fd, -1
        if fd >= 0:
            self.unwatch(self._woken)
            os.close(fd)
            os.close(self._woken)

    def post(self, event: Event) -> None:
        """For any thread, and for signal handlers. Nothing else here is."""
        self._inbox.append(event)
        with self._wake_lock, suppress(OSError):
            os.write(self.wake_fd, b"\0")

    def watch(self, fd: int, reader: Reader) -> None:
        self._selector.register(fd, selectors.EVENT_READ, reader)

    def unwatch(self, fd: int | None) -> None:
        if fd is not None and fd >= 0:
            with suppress(KeyError):
                self._selector.unregister(fd)

    def wait(self, seconds: float | None) -> list[tuple[int, Reader]]:
        """Return the readable descriptors, each with its reader."""
        return [
            (key.fd, key.data) for key, _ in self._selector.select(0 if self._inbox else seconds)
        ]

    def posted(self) -> Iterator[Event]:
        """Those that are there now, so that a flood cannot keep the caller from its deadlines."""
        for _ in range(len(self._inbox)):
            yield self._inbox.popleft()

    def _drain(self) -> Iterable[Event]:
        os.read(self._woken, 1 << 16)
        return ()
