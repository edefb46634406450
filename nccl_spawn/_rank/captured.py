"""Unpickles what run()'s function has captured."""

import linecache
from typing import Any

from .patches import main_definitions


def arrive(
    arguments: object, function: object, context: tuple[list[Any], dict[str, list[str]]]
) -> tuple[object, object]:
    definitions, sources = context
    for name, lines in sources.items():  # with no time, linecache never looks for the file
        linecache.cache[name] = sum(map(len, lines)), None, lines, name
    main_definitions.install(definitions)
    return function, arguments


def storage_of(data: bytes, device: str) -> Any:
    import torch

    storage = torch.UntypedStorage.from_buffer(data, dtype=torch.uint8)
    return (
        storage
        if device == "cpu"
        else torch.UntypedStorage(len(data), device=device).copy_(storage)
    )
