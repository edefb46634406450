"""A job's temporary folder. Its name follows from the marker, so that the guardian knows it.

It also lists the hidden folders that ranks make beside a checkpoint, in case they are killed.
"""

import os
from contextlib import suppress

from .tree import Marker


def scratch_folder(marker: Marker) -> str:
    return os.path.abspath(f"{os.environ.get('TMPDIR') or '/tmp'}/nccl_spawn-{marker.value:x}")


def part_of(folder: str, number: int) -> str:
    """One that can be removed before the rest."""
    return os.path.join(folder, f"{os.path.basename(folder)}.{number}")


def litter_prefix(folder: str) -> str:
    """How the name of such a hidden folder begins."""
    return f".{os.path.basename(folder)}-"


def note_litter(folder: str, hidden: str) -> None:
    """A folder, or how the names of several files begin."""
    for each in (os.path.dirname(folder), folder):
        os.makedirs(each, 0o700, exist_ok=True)
    os.symlink(hidden, os.path.join(folder, os.path.basename(hidden)))


def forget_litter(folder: str, name: str) -> None:
    os.unlink(os.path.join(folder, name))


def keep_backup(hidden: str, target: str, new: str) -> None:
    """Put `new` in the target's place. If `hidden` is left to us, we put the old file back."""
    os.link(target, f"{hidden}/old")
    os.link(new, f"{hidden}/new")
    os.symlink(target, f"{hidden}/place")
    os.replace(new, target)


def restore_backup(hidden: str) -> None:
    with suppress(OSError):
        if os.path.samefile(f"{hidden}/new", place := os.readlink(f"{hidden}/place")):
            os.replace(f"{hidden}/old", place)


def remove_scratch(marker: Marker) -> None:
    remove(scratch_folder(marker))


def remove(folder: str) -> None:
    if os.path.exists(folder):
        import glob
        import shutil

        with suppress(OSError):
            # Anyone can make a folder of that name, and so choose where its links lead.
            names = os.listdir(folder) if os.lstat(folder).st_uid == os.geteuid() else ()
            for name in names:
                if name.startswith(f"{os.path.basename(folder)}."):
                    remove(os.path.join(folder, name))
                elif name.startswith(litter_prefix(folder)):
                    restore_backup(hidden := os.readlink(os.path.join(folder, name)))
                    shutil.rmtree(hidden, ignore_errors=True)
                    for file in glob.glob(f"{glob.escape(hidden)}*"):
                        os.unlink(file)
        shutil.rmtree(folder, ignore_errors=True)
