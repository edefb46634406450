"""Makes one destroy only forget its groups: after an abort, shutdown can block for a minute."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager

from ..communicators import C10D


@contextmanager
def skipped() -> Iterator[None]:
    c10d = sys.modules[C10D]
    places = [(c10d.ProcessGroup, "shutdown"), (c10d, "_shutdown_backend")]
    saved = [(owner, name, vars(owner)[name]) for owner, name in places if name in vars(owner)]
    for owner, name, _ in saved:
        setattr(owner, name, lambda group: None)
    try:
        yield
    finally:
        for owner, name, original in saved:
            setattr(owner, name, original)
