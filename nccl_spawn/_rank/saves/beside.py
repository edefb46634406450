"""Has a file written beside its place and then renamed, so that a kill leaves the old one."""

import os
import shutil
import stat
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

from ..._system import scratch

_DESCRIPTORS = ("/proc/", "/dev/fd/", "/dev/std")  # their holder would not see a new file


@contextmanager
def beside(path: str, scratch_folder: str) -> Iterator[str]:
    """Yield the path to write to. That is `path` itself, where there is no other way.

    The file keeps its name, in a folder of its own: torch names an archive's entries after it,
    and NumPy goes by its ending.
    """
    with ExitStack() as made:
        folder = None
        with suppress(OSError, ValueError):  # the writer will meet the same, and say so its own way
            if _can_be_replaced(path, target := os.path.realpath(path)):
                prefix = scratch.litter_prefix(scratch_folder)
                folder = tempfile.mkdtemp(prefix=prefix, dir=os.path.dirname(target))
                made.callback(shutil.rmtree, folder, ignore_errors=True)
                scratch.note_litter(scratch_folder, folder)
        if folder is None:
            yield path
        else:
            yield (new := os.path.join(folder, os.path.basename(path)))
            _replace(target, new)


def _can_be_replaced(path: str, target: str) -> bool:
    if os.path.abspath(path).startswith(_DESCRIPTORS) or not os.path.basename(path):
        return False
    try:
        old = os.stat(path)
    except FileNotFoundError:
        return True
    space = os.statvfs(target)  # with room for only one, the new one is what torchrun would keep
    has_room = not space.f_blocks or space.f_bavail * space.f_frsize > old.st_size
    return stat.S_ISREG(old.st_mode) and os.access(target, os.W_OK) and has_room


def _replace(target: str, new: str) -> None:
    with suppress(OSError):  # there may be no old file, or we may not give the new one away
        old = os.stat(target)
        os.chmod(new, stat.S_IMODE(old.st_mode))
        os.chown(new, -1, old.st_gid)
        os.chown(new, old.st_uid, -1)
    try:
        os.replace(new, target)
    except OSError:  # it is a mount of its own, or another user's in a sticky folder
        shutil.copyfile(new, target)
