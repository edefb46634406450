"""Shows in `ps` which rank a process is, or which rank forked it.

A title, also one that the script sets, is cut to the room of the command line.
"""

from ..._protocol.messages import Spec
from ..._system.titles import set_title


def install(spec: Spec) -> None:
    set_title(f"rank {spec.rank}", spec.command)


def mark_as_child(spec: Spec) -> None:
    set_title(f"child of rank {spec.rank}", spec.command)
