"""How the nodes reach node 0's second port, if the given address forwards only one."""

import socket
import time
from collections.abc import Iterator

from .._system.errors import LaunchError
from .links import SILENCE

_TRY = 2.0
_MOST = 6


def own() -> list[str]:
    import psutil

    listed = (each for named in psutil.net_if_addrs().values() for each in named)
    found = (each.address for each in listed if each.family in (socket.AF_INET, socket.AF_INET6))
    return sorted((each for each in found if not each.startswith(("127.", "::1", "fe80"))), key=len)


def is_own(address: str) -> bool:
    """Rather than one that forwards to us."""
    try:
        family, kind, *_, place = socket.getaddrinfo(address, 0, type=socket.SOCK_STREAM)[0]
        with socket.socket(family, kind) as probe:
            probe.bind(place)
    except OSError:
        return False
    return True


def offered(given: str, local: str | None) -> list[str]:
    return list(dict.fromkeys(filter(None, [given, local, *own()])))


def dial(addresses: list[str], port: int) -> tuple[socket.socket, str]:
    """Return a connection, and the address that has given it."""
    reasons = {}
    for address in _in_turn(addresses):
        try:
            return socket.create_connection((address, port), timeout=_TRY), address
        except OSError as error:
            reasons[address] = error.strerror or error
    tried = ", ".join(f"{address} ({reason})" for address, reason in reasons.items())
    raise LaunchError(f"node 0's second port, {port}, does not answer at {tried}")


def _in_turn(addresses: list[str]) -> Iterator[str]:
    """One that we have too, as Docker's bridge, is tried last: it is most likely our own."""
    yield addresses[0]
    ours, deadline = set(own()), time.monotonic() + SILENCE - _TRY
    others = sorted(addresses[1:], key=lambda each: each in ours)[:_MOST]
    for address in [*others, addresses[0]] * 2:
        if time.monotonic() < deadline:
            yield address
