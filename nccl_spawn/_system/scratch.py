"""A job's temporary folder. Its name follows from the marker, so that the guardian knows it."""

import os
from contextlib import suppress

from .tree import Marker


def scratch_folder(marker: Marker) -> str:
    return os.path.abspath(f"{os.environ.get('TMPDIR') or '/tmp'}/nccl_spawn-{marker.value:x}")


def litter_prefix(folder: str) -> str:
    """How the name of a folder that the job makes elsewhere begins."""
    return f".{os.path.basename(folder)}-"


def note_litter(folder: str, path: str) -> None:
    """Have that folder removed at the job's end, in case its maker is killed."""
    os.makedirs(folder, 0o700, exist_ok=True)
    os.symlink(path, os.path.join(folder, os.path.basename(path)))


def remove_scratch(marker: Marker) -> None:
    if os.path.exists(folder := scratch_folder(marker)):
        import shutil

        with suppress(OSError):
            for name in os.listdir(folder):
                if name.startswith(litter_prefix(folder)):
                    # By the link's own name, so that no link can lead us to anything else.
                    place = os.path.dirname(os.readlink(os.path.join(folder, name)))
                    shutil.rmtree(os.path.join(place, name), ignore_errors=True)
        shutil.rmtree(folder, ignore_errors=True)
