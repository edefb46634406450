"""What pytest's process and the ranks of a marked test tell each other."""

import io
from json import dumps, loads  # as they are before a test mocks them
from pathlib import Path
from typing import Any, NamedTuple

IN_RANK = "nccl_spawn-rank"  # the plugin that is registered only in the ranks' pytest


class Invocation(NamedTuple):
    """How to make a pytest like the user's."""

    folder: Path
    arguments: list[str]
    options: dict[str, bytes]  # each pickled, since it may need the plugins to be loaded
    worker: dict[str, Any] | None  # what xdist has told this worker
    basetemp: Path
    files: list[str]


class Trial(NamedTuple):
    """One test, as each rank gets it."""

    invocation: Invocation
    names: tuple[str, ...]
    backend: str | None
    tmp_path: Path
    folder: Path
    captures: bool
    coverage: object  # the configuration of coverage.py, if that is measuring
    seed: int  # for Hypothesis

    def file(self, rank: int, kind: str) -> Path:
        """Files, so that what a rank has said is there after it has crashed."""
        return self.folder / f"{rank}.{kind}"

    def record(self, rank: int, kind: str, /, **entry: object) -> None:
        with io.FileIO(self.file(rank, kind), "a") as file:  # `open` may be a mock too
            file.write(f"{dumps(entry, default=str)}\n".encode())

    def text(self, rank: int, kind: str) -> str:
        file = self.file(rank, kind)
        return file.read_text(errors="replace") if file.exists() else ""

    def records(self, rank: int, kind: str) -> list[dict[str, Any]]:
        return [loads(line) for line in self.text(rank, kind).split("\n")[:-1]]


def names_of(item: Any) -> tuple[str, ...]:
    """Not its id, to which xdist may have added a group."""
    return str(item.path), *(node.name for node in item.listchain()[1:])
