"""Flags of torchrun of which we can honour some values."""

from argparse import Namespace
from collections.abc import Callable

from .._protocol import settings
from .._system.errors import UsageError
from .._system.signals import PASSED, STOPS

_ACCEPTED = {
    "start_method": ("spawn", "fork", "forkserver"),  # torchrun's scripts are new processes too
    "logs_specs": ("default",),
    "event_log_handler": ("null",),
}


def check(flags: Namespace, warn: Callable[[str], None]) -> None:
    for name, accepted in _ACCEPTED.items():
        if (value := getattr(flags, name)) and value not in accepted:
            flag, choices = name.replace("_", "-"), " or ".join(accepted)
            raise UsageError(f"--{flag} can only be {choices}, not {settings.shown(value)}")
    if flags.exit_barrier_timeout:
        warn("--exit-barrier-timeout has no effect: nodes wait for each other; see --timeout")


def extra_stops(names: str) -> frozenset[int]:
    """The signals of --signals-to-handle that do not stop a job anyway."""
    known = {each.name: each for each in (*STOPS, *PASSED)}
    given = list(filter(None, map(str.strip, names.split(","))))
    for name in given:
        if name not in known:
            choices = ", ".join(known)
            raise UsageError(f"--signals-to-handle takes {choices}, not {settings.shown(name)}")
    return frozenset(known[name] for name in given).difference(STOPS)
