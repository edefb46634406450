"""Reads from the arguments of init_process_group who the caller is, and where it meets."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple


class Place(NamedTuple):
    name: str  # a port or a path. Not the host, since one host has many names
    is_by_variables: bool = False

    @property
    def words(self) -> str:
        return f"port {self.name}" if self.name.isdecimal() else self.name


def of_call(given: Mapping[str, Any]) -> tuple[int, int, Place]:
    """Its rank and the world's size, or -1 for each that is missing."""
    from urllib.parse import parse_qsl, urlparse

    store, url = given.get("store"), urlparse(given.get("init_method") or "env://")
    found = {name: os.environ.get(name.upper(), -1) for name in ("rank", "world_size")}
    found |= dict(parse_qsl(url.query))
    found |= {name: given[name] for name in found if given.get(name, -1) != -1}
    if store is not None and not given.get("init_method"):  # torch may since have made one
        place = Place(_name_of(store))
    elif url.scheme != "env":
        place = Place(str(url.port or url.path))
    else:
        place = Place(os.environ.get("MASTER_PORT") or "env", is_by_variables=True)
    return int(found["rank"]), int(found["world_size"]), place


def _name_of(store: Any) -> str:
    """Ranks that share a store of no name most likely share their parent too."""
    while inner := getattr(store, "underlying_store", None):
        store = inner
    name = getattr(store, "port", None) or getattr(store, "path", None)
    return str(name or f"the store of pid {os.getppid()}")
