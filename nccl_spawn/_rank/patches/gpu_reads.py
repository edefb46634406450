"""Makes each read of the GPU raise, once NCCL is to be aborted under this rank's work.

After the abort a read would give a wrong value and no error. Nothing is changed before that.
"""

import sys
import warnings
from typing import Any

from ..._system.pristine import time
from ..._system.threads import tops_of_others
from ..current import CurrentRank
from ..saves import wrong_values
from ..saves.wrong_values import SpoiledRead
from ..waits import blocking, other_threads

_STILL = 0.05  # a thread that stays at a read for so long, behind stuck work, is blocked in it
_library: list[Any] = []


def install(rank: CurrentRank) -> None:
    """Call before the abort, so that the reads that are waiting for it are still there."""
    _refuse_new_reads()
    others = other_threads.tops(rank.main_thread)
    places = {ident: (top, top.f_lasti) for ident, top in others.items()}
    if any(blocking.is_at_a_read(top) for top in others.values()):
        time.sleep(_STILL)
    tops = tops_of_others()
    still = {i: top for i, (top, at) in places.items() if tops.get(i) is top and top.f_lasti == at}
    main = [tops[rank.main_thread]] if rank.main_thread in tops else []
    if any(map(blocking.is_at_a_read, main)):
        rank.pending.on_wrong_read()
    for ident in (ident for ident, top in still.items() if blocking.is_at_a_read(top)):
        _raise_on_return(ident)
    wrong_values.before_abort(any(map(blocking.may_copy_in_place, [*still.values(), *main])))


def uninstall() -> None:
    wrong_values.forget()
    while _library:
        _library.pop()._destroy()


def _raise_on_return(ident: int) -> None:
    """Python raises this as the native call returns, before anything can keep its result."""
    import ctypes

    ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(ident), ctypes.py_object(SpoiledRead))


def _refuse_new_reads() -> None:
    """In torch's dispatcher, which every thread and every way of reading passes."""
    if _library:
        return
    torch = sys.modules["torch"]

    def copy(target: Any, source: Any, non_blocking: bool = False) -> Any:
        if source.is_cuda and not target.is_cuda:
            raise SpoiledRead
        for_all_devices = torch._C.DispatchKey.CompositeExplicitAutograd  # what ours now hides
        return torch.ops.aten.copy_.default._op_dk(for_all_devices, target, source, non_blocking)

    def item(source: Any) -> None:
        raise SpoiledRead

    _library.append(library := torch.library.Library("aten", "IMPL"))
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that a kernel is replaced
        library.impl("copy_", copy, "CUDA")
        library.impl("_local_scalar_dense", item, "CUDA")
