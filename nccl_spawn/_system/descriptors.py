"""File descriptors: nameless files, spare ones, and numbers that nobody else will reach."""

import fcntl
import io
import os
import posix  # `os` may be a fake file system's
import resource
from contextlib import suppress

_HIGH = 4096
_ROOM = 16  # kept free under the hard limit
_SPARES = 12


def anonymous_file() -> int:
    """A file with no name, so that nothing is left to clean up."""
    try:
        return os.memfd_create("nccl_spawn")
    except (AttributeError, OSError):
        import tempfile

        with tempfile.TemporaryFile() as file:
            return os.dup(file.fileno())


def file_holding(data: bytes | memoryview) -> int:
    fd = anonymous_file()
    try:
        with io.BufferedWriter(io.FileIO(fd, "w", closefd=False)) as file:  # `open` may be a mock
            file.write(data)
    except BaseException:
        os.close(fd)
        raise
    return fd


def take_contents(fd: int) -> bytes:
    with io.FileIO(fd) as file:
        file.seek(0)
        return file.read()


def move_up(fd: int, lowest: int = _HIGH) -> int:
    """Give a descriptor a high number, and close it on exec. Return that number.

    Code that closes what it inherited, and then opens files, is given the low numbers again. What
    we then wrote to one of those would land in its file. Where the soft limit is the usual 1024,
    the new number is one that it can never be given.
    """
    limits = soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    lowest = min(lowest, max(hard - _ROOM, 0))
    raised = max(soft, lowest + _ROOM), hard
    with suppress(OSError, ValueError):  # with no room up there, it stays where it is
        resource.setrlimit(resource.RLIMIT_NOFILE, raised)
        try:
            old, fd = fd, fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, lowest)
        finally:
            resource.setrlimit(resource.RLIMIT_NOFILE, limits)
        os.close(old)
    os.set_inheritable(fd, False)
    return fd


class Spares:
    """Descriptors that are held only to be given up, when a caller has used all the others."""

    def __init__(self) -> None:
        self._fds: list[int] = []

    def hold(self) -> None:
        with suppress(OSError):
            while len(self._fds) < _SPARES:
                self._fds.append(os.open(os.devnull, os.O_RDONLY))

    def release(self) -> None:
        while self._fds:
            os.close(self._fds.pop())


def listed() -> set[int]:
    with suppress(OSError):  # there may be none to spare
        listings = posix.open("/", os.O_RDONLY)  # the number that the listing itself will take
        posix.close(listings)
        return set(map(int, posix.listdir("/proc/self/fd"))) - {listings}
    return set()


def open_on(file: os.stat_result) -> set[int]:
    """This process's descriptors of that file."""
    found = set()
    for fd in listed():
        with suppress(OSError):
            if os.path.samestat(file, os.fstat(fd)):
                found.add(fd)
    return found
