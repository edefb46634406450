"""Notices that a file has changed since a process imported it."""

import os
from collections.abc import Iterable

Stamp = tuple[int, int] | None


def _stamp(file: str) -> Stamp:
    try:
        now = os.stat(file)
    except OSError:  # such as one inside a zip file
        return None
    return now.st_ino, now.st_ctime_ns


class Stamps:
    def __init__(self, files: Iterable[str], began: int) -> None:
        """`began` is time.time_ns() before the import."""
        stamps = ((file, _stamp(file)) for file in files)
        # What was written during the import may have been read before that.
        self._stamps = {file: None if now and now[1] >= began else now for file, now in stamps}

    def changed_file(self) -> str | None:
        return next((file for file, old in self._stamps.items() if _stamp(file) != old), None)
