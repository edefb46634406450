"""Asks the processes below a rank for their stacks. _system/worker_stacks.py is the other end."""

import os
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

from .._policy.state import Worker
from .._system.helper_group import is_memory_file, memory_files
from .._system.process import Process, Stat
from .._system.signals import DUMP
from .._system.worker_stacks import FILE
from .inspection import frames_in

_MOST = 64  # for each rank


class AskedWorkers:
    """From our question until we read the answers."""

    def __init__(
        self, ranks: Mapping[int, int], members: Mapping[Process, Stat], by_signal: bool
    ) -> None:
        """`ranks` has each one's pid."""
        children = defaultdict(list)
        for process, now in members.items():
            children[now.parent].append(process)
        self._asked: dict[int, list[tuple[Process, str, int]]] = defaultdict(list)
        for index, pid in ranks.items():
            below = children.pop(pid, [])
            for process in below:
                below += children.pop(process.pid, [])
            for process in below[:_MOST]:
                with suppress(OSError):  # it may have ended
                    self._asked[index].append((process, *_ask(process, by_signal)))

    def answers(self) -> dict[int, tuple[Worker, ...]]:
        return {index: tuple(_read(asked)) for index, asked in self._asked.items()}


def _ask(process: Process, by_signal: bool) -> tuple[str, int]:
    """Return its file, if it has one, and where the answer will begin."""
    for path in memory_files(process.pid, f"{FILE}{process.pid} "):
        size, number = os.stat(path).st_size, os.readlink(path).split()[3]
        pipe = f"/proc/{process.pid}/fd/{number}"
        if by_signal and process.catches(DUMP, if_unlisted=False):
            process.send(DUMP)
        elif os.readlink(pipe).startswith("pipe:"):
            fd = os.open(pipe, os.O_WRONLY | os.O_NONBLOCK)
            try:
                os.write(fd, b"?")
            finally:
                os.close(fd)
        return path, size
    return "", 0


def _read(asked: list[tuple[Process, str, int]]) -> Iterator[Worker]:
    for process, path, offset in asked:
        if not path and process.stat():
            yield Worker((), " ".join(process.argv())[:200] or process.name())
        elif is_memory_file(path, FILE):
            with suppress(OSError), open(path, "rb") as file:
                threads = file.read()[offset:].decode(errors="replace").strip().split("\n\n")
                yield Worker(frames_in(threads[-1]))  # the oldest
