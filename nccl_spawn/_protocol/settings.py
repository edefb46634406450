"""The settings that are each a keyword, a flag and an NCCL_SPAWN_* variable."""

import os
import reprlib
from typing import Any, NamedTuple

from .._system.errors import UsageError

MAX_RANKS = 4096
FOR_EVER = 10**9  # seconds. Longer times are cut to this, since Python's waits overflow on them


class Settings(NamedTuple):
    shutdown_timeout: float = 30.0
    abort_after: float = 1.0
    timeout: float | None = None
    report: str | None = None
    hang_timeout: float | None = None


HELP = {
    "shutdown_timeout": "seconds that ranks get to clean up before they are killed (default 30)",
    "abort_after": "seconds that a stuck rank waits in a stop before it is freed (default 1)",
    "timeout": "stop the job after this many seconds, and show where each rank was",
    "hang_timeout": "stop at a deadlock, or when no operation has begun or ended for so long",
    "report": "write a JSON report of how the job ended to this file",
}


def resolve(**given: object) -> Settings:
    """Check each setting, taking those that are None from the environment or the defaults."""
    values: dict[str, Any] = {}
    for name in Settings._fields:
        value, source = given.get(name), name
        if value is None:
            source = f"NCCL_SPAWN_{name.upper()}"
            value = os.environ.get(source) or None
        if value is not None:
            values[name] = _path(source, value) if name == "report" else seconds(source, value)
    for name in ("timeout", "hang_timeout"):
        if values.get(name) == 0:
            raise UsageError(f"{name} must be more than 0 seconds; leave it out for no limit")
    return Settings(**values)


def seconds(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        number = -1
    if isinstance(value, bool) or not 0 <= number < float("inf"):
        raise UsageError(f"{name} must be a number of seconds, 0 or more, not {shown(value)}")
    return min(number, FOR_EVER)


def rank_count(name: str, value: Any) -> int:
    if not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if not 1 <= value <= MAX_RANKS:
        raise UsageError(f"{name} must be from 1 to {MAX_RANKS}, not {shown(int(value))}")
    return int(value)


def shown(value: object) -> str:
    """A bad value, short enough for one line."""
    if isinstance(value, int) and abs(value) >= 10**30:
        return "a number of more than 30 digits"
    return reprlib.repr(value)


def check_working_folder() -> None:
    try:
        os.getcwd()
    except FileNotFoundError:
        raise UsageError("the working folder has been deleted; change to one that exists") from None


def _path(name: str, value: object) -> str:
    if not isinstance(value, str | os.PathLike) or not value:
        raise UsageError(f"{name} must be the path of a file, not {value!r}")
    if not os.path.isabs(value):
        check_working_folder()
    return os.path.abspath(value)
