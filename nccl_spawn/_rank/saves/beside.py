"""Has a file written beside its place and then renamed, so that a kill leaves the old one.

It lies in a hidden folder, since NFS has no O_TMPFILE. A device, a pipe, a file that is empty or
open for writing, and one with no room or right for a copy are written in place.
"""

import fcntl
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..._system import descriptors, scratch

_OF_DESCRIPTORS = ("/proc/", "/dev/fd/", "/dev/std")


@contextmanager
def beside(path: str, scratch_folder: str) -> Iterator[str]:
    """Yield the path to write to. That is `path` itself, where there is no other way.

    The file keeps its name, in a folder of its own: torch names an archive's entries after it,
    and NumPy goes by its ending.
    """
    with ExitStack() as made:
        hidden = None
        with suppress(OSError, ValueError):  # the writer will meet the same, and say so its own way
            target, hidden = os.path.realpath(path), folder(path, scratch_folder, made)
        if hidden is None:
            yield path
            return
        yield (new := os.path.join(hidden, os.path.basename(path)))
        _copy_attributes(target, new)
        try:
            os.replace(new, target)
        except OSError:  # it is a mount of its own, or another user's in a sticky folder
            shutil.copyfile(new, target)


def folder(path: str, scratch_folder: str, made: ExitStack) -> str | None:
    """Make a hidden one beside that file, if another file can take its place."""
    if not _can_be_replaced(path):
        return None
    place = os.path.dirname(os.path.realpath(path))
    hidden = tempfile.mkdtemp(prefix=scratch.litter_prefix(scratch_folder), dir=place)
    made.callback(shutil.rmtree, hidden, ignore_errors=True)
    scratch.note_litter(scratch_folder, hidden)
    return hidden


def _can_be_replaced(path: str) -> bool:
    if os.path.abspath(path).startswith(_OF_DESCRIPTORS) or not os.path.basename(path):
        return False
    try:
        old = os.stat(path)
    except FileNotFoundError:
        return True
    if not (stat.S_ISREG(old.st_mode) and os.access(path, os.W_OK)):
        return False
    # What is written to an open one would be lost. An empty one is likely made for that purpose.
    modes = (fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE for fd in descriptors.open_on(old))
    is_free = old.st_size > 0 and all(mode == os.O_RDONLY for mode in modes)
    return is_free and has_room(path, old.st_size)


def has_room(path: str | os.PathLike[str], size: int) -> bool:
    """With room for only one copy, the new one is what torchrun would keep."""
    space = os.statvfs(path)
    return not space.f_blocks or space.f_bavail * space.f_frsize > size


def back_up(target: str, hidden: str) -> None:
    """Keep a file in the hidden folder beside it, and leave an empty one in its place."""
    os.close(os.open(new := os.path.join(hidden, "empty"), os.O_CREAT))
    _copy_attributes(target, new)
    scratch.keep_backup(hidden, target, new)


def _copy_attributes(old: str, new: str) -> None:
    with suppress(OSError):  # there may be no old file, or we may not give the new one away
        shutil.copystat(old, new)
        os.utime(new)
        os.chown(new, -1, os.stat(old).st_gid)
        os.chown(new, os.stat(old).st_uid, -1)
