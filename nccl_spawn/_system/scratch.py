"""A job's temporary folder. Its name follows from the marker, so that the guardian knows it."""

import os

from .tree import Marker


def scratch_folder(marker: Marker) -> str:
    return os.path.abspath(f"{os.environ.get('TMPDIR') or '/tmp'}/nccl_spawn-{marker.value:x}")


def remove_scratch(marker: Marker) -> None:
    if os.path.exists(folder := scratch_folder(marker)):
        import shutil

        shutil.rmtree(folder, ignore_errors=True)
