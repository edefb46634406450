"""Reads `@pytest.mark.nccl_spawn`."""

from typing import Any, NamedTuple

import pytest

from .._protocol import settings
from .._system.errors import UsageError

_SIZE = "nccl_spawn_nprocs"


class Asked(NamedTuple):
    nprocs: int = 2
    backend: str | None = "gloo"
    timeout: float | None = None


def _keywords(node: Any) -> dict[str, Any]:
    """A function's marker wins over its class's, and that over its module's, word by word."""
    marks = reversed(list(node.iter_markers("nccl_spawn")))
    return {name: value for mark in marks for name, value in mark.kwargs.items()}


def parametrize_sizes(metafunc: pytest.Metafunc) -> None:
    sizes = _keywords(metafunc.definition).get("nprocs")
    if isinstance(sizes, list | tuple | range) and sizes:
        metafunc.fixturenames.append(_SIZE)
        metafunc.parametrize(_SIZE, sizes, ids=[f"nprocs={size}" for size in sizes])


def read(item: pytest.Item) -> Asked:
    """Raises UsageError or TypeError."""
    given = _keywords(item)
    has_positional = any(mark.args for mark in item.iter_markers("nccl_spawn"))
    if (unknown := sorted(given.keys() - Asked._fields)) or has_positional:
        wrong = ", ".join(unknown) or "a positional argument"
        raise UsageError(f"it takes the keywords nprocs, backend and timeout, not {wrong}")
    nprocs, backend, timeout = Asked(**given)
    if isinstance(nprocs, list | tuple | range):
        params = getattr(getattr(item, "callspec", None), "params", {})
        if _SIZE not in params:
            raise UsageError(
                "a list of nprocs must not be empty, and does not work in a unittest.TestCase "
                "or a pytest.param"
            )
        nprocs = params[_SIZE]
    if not (backend is None or (isinstance(backend, str) and backend)):
        raise UsageError(f'backend must be a name such as "gloo", or None, not {backend!r}')
    timeout = settings.resolve(timeout=timeout).timeout
    return Asked(settings.rank_count("nprocs", nprocs), backend, timeout)
