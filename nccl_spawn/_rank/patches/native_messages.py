"""Notes the groups that have had a functional send or receive, as torch.compile makes them.

Those pass the ledger by, so the peer's half would look as if it could never be met.
"""

import sys
from contextlib import suppress
from functools import partial
from typing import Any

from ..waits import ledger

_SPACE = "_c10d_functional"
_library: list[Any] = []


def install() -> None:
    torch = sys.modules["torch"]
    space = getattr(torch.ops, _SPACE)
    if _library or not hasattr(space, "isend"):
        return
    _library.append(library := torch.library.Library(_SPACE, "IMPL"))
    for name in ("isend", "irecv", "batch_p2p_ops"):
        if operator := getattr(space, name, None):
            for_all_devices = torch._C.DispatchKey.CompositeExplicitAutograd  # what ours now hides
            original = partial(operator.default._op_dk, for_all_devices)
            for device in ("CPU", "CUDA"):
                with suppress(RuntimeError):  # another library has a kernel there
                    library.impl(name, partial(_note, original, device == "CUDA"), device)


def _note(original: Any, is_on_gpu: bool, *args: Any) -> Any:
    with suppress(Exception):  # an odd group is for torch to refuse
        group = sys.modules["torch"]._C._distributed_c10d._resolve_process_group(args[-1])
        ledger.open_books(group)[:2][is_on_gpu].is_uncounted = True
    return original(*args)
