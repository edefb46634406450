"""Forked ranks of the command line."""

import os
import sys
from typing import NoReturn

from ..._protocol.messages import RankFds, Script, Spec
from ..._rank import script
from ..orders import ROOM
from .patches import listed_environment


def prepare(program: Script) -> None:
    """In the server, before the imports."""
    del os.environ[ROOM[0]]
    script.prepare_path(program)
    sys.argv = list(program.argv)


def enter(spec: Spec, program: Script, fds: list[int]) -> NoReturn:
    os.setsid()
    spec.marker.apply()
    listed_environment.install(spec.environment)
    script.run(spec, program, RankFds(*fds), add_path=False)
