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
    for each in (os.path.dirname(folder), folder):
        os.makedirs(each, 0o700, exist_ok=True)
    os.symlink(hidden, os.path.join(folder, os.path.basename(hidden)))


def keep_backup(hidden: str, name: str, new: str) -> None:
    """Put `new` in the place of that file beside `hidden`. If that is left to us, we undo this."""
    target = os.path.join(os.path.dirname(hidden), name)
    _link(target, f"{hidden}/old", name)
    _link(new, f"{hidden}/new", name)
    os.replace(new, target)


def restore_only_while(hidden: str, name: str) -> None:
    """Once this file has been replaced, the backups are of no more use."""
    _link(os.path.join(os.path.dirname(hidden), name), f"{hidden}/while", name)


def _link(file: str, folder: str, name: str) -> None:
    os.makedirs(folder, exist_ok=True)
    os.link(file, os.path.join(folder, name))


def restore_backup(hidden: str) -> None:
    def listed(kind: str) -> list[tuple[str, str]]:
        names = os.listdir(f"{hidden}/{kind}") if os.path.isdir(f"{hidden}/{kind}") else ()
        return [(f"{hidden}/{kind}/{each}", f"{os.path.dirname(hidden)}/{each}") for each in names]

    with suppress(OSError):
        for kept, place in listed("while"):
            if not os.path.lexists(place):  # killed as it was being replaced
                os.link(kept, place)
            if not os.path.samefile(kept, place):
                return
        for new, place in listed("new"):
            if os.path.exists(place) and os.path.samefile(new, place):
                os.replace(f"{hidden}/old/{os.path.basename(place)}", place)


def remove_scratch(marker: Marker) -> None:
    remove(scratch_folder(marker))


def remove(folder: str) -> None:
    if os.path.exists(folder):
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
        shutil.rmtree(folder, ignore_errors=True)
