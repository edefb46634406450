"""Passes the calls of ProcessGroup's operations, and of Work.wait, by the ledger.

The methods are wrapped and not torch.distributed's functions, which Dynamo and P2POp know by
identity. No wrapper catches an error of torch's: a signal's handler would run in that clause, and
Ctrl-C would no longer replace the error of a peer that it has ended.
"""

import sys
from collections.abc import Callable
from datetime import timedelta
from functools import partial, wraps
from typing import Any

from ..._protocol.sightings import BARRIER, RECV, SEND
from ..reroute import hide_from_dynamo
from ..waits import calls, ledger
from ..waits.ledger import Method
from ..waits.sites import Sites
from . import other_aborts

# By the name that we show: each method, and which argument has the size that all ranks must give.
_COLLECTIVES: dict[str, dict[str, int | None]] = {
    "all_reduce": {"allreduce": 0, "allreduce_coalesced": None},
    "broadcast": {"broadcast": 0},
    "reduce": {"reduce": 0},
    "gather": dict.fromkeys(["gather", "gather_single", "gather_into_tensor"]),
    "scatter": {"scatter": None},
    "all_gather": {
        "allgather": 0,
        "all_gather_single": 1,
        "_allgather_base": 1,
        "allgather_coalesced": None,
        "all_gather_single_coalesced": None,
        "allgather_into_tensor_coalesced": None,
    },
    "reduce_scatter": {
        "reduce_scatter": 1,
        "reduce_scatter_single": 0,
        "_reduce_scatter_base": 0,
        "reduce_scatter_single_coalesced": None,
        "reduce_scatter_tensor_coalesced": None,
    },
    "all_to_all": dict.fromkeys(["alltoall", "alltoall_base", "all_to_all_single"]),
    BARRIER: {"barrier": None},
}


def install(c10d: Any) -> None:
    makers: dict[str, Callable[[Method], Method]] = {
        "send": partial(ledger.noting, SEND, 0),
        "recv": partial(ledger.noting, RECV, 0),
        "recv_anysource": partial(ledger.noting, RECV, None),
        "abort": other_aborts.announcing,
        "monitored_barrier": _monitored,
        "_start_coalescing": _batch_start,
        "_end_coalescing": _batch_end,
    }
    for name, methods in _COLLECTIVES.items():
        makers |= {method: partial(ledger.noting, name, at) for method, at in methods.items()}
    if not calls.codes:
        calls.files.add(__file__)
        native = vars(sys.modules["torch._C._distributed_c10d"]).items()
        ledger.timed.update(
            [timedelta], (kind for name, kind in native if name.endswith("Options"))
        )
        _wrap(c10d.ProcessGroup, makers)
        _wrap(c10d.Work, {"wait": ledger.noting_waits})
        called = (each.__code__ for each in vars(ledger).values() if hasattr(each, "__code__"))
        hide_from_dynamo((*calls.codes, *called, Sites.find.__code__))


class _Inherited:
    """Hides our function from a subclass, where pybind11 would take it for an override.

    A copy of torch's method would also hide a true override, in a base that comes later.
    """

    def __init__(self, subclass: type, name: str) -> None:
        self._subclass, self._name = subclass, name

    def __get__(self, instance: object, owner: type) -> Any:
        later: Any = super(self._subclass, owner if instance is None else instance)
        found = getattr(later, self._name)
        is_ours = getattr(found, "__code__", None) in calls.codes
        return found.__wrapped__.__get__(instance, owner) if is_ours else found


def _wrap(kind: Any, makers: dict[str, Callable[[Method], Method]]) -> None:
    names = [name for name in makers if name in vars(kind)]

    def spare(subclass: type) -> None:
        for name in names:
            if getattr(subclass, name) is vars(kind)[name]:
                setattr(subclass, name, _Inherited(subclass, name))

    for name in names:
        original = vars(kind)[name]
        wrapper: Any = wraps(original)(makers[name](original))
        wrapper._torchdynamo_disable = True  # it ends a graph, as the native method does
        # By its caller's name pybind11 tells a call through super() from one that it must pass on.
        wrapper.__code__ = wrapper.__code__.replace(co_name=name)
        calls.codes.add(wrapper.__code__)
        setattr(kind, name, wrapper)
    for subclass in kind.__subclasses__():
        spare(subclass)

    def on_subclass(subclass: Any, /, **options: Any) -> None:
        super(kind, subclass).__init_subclass__(**options)
        spare(subclass)

    kind.__init_subclass__ = classmethod(on_subclass)


def _monitored(original: Method) -> Method:
    def monitored_barrier(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        """It is made of messages, and rank 0 has more of them than the others."""
        book = ledger.open_books(group)[0]
        before = book.count()
        result = original(group, *args, **kwargs)
        book.surplus += book.count() - before
        return result

    return monitored_barrier


def _batch_start(original: Method) -> Method:
    def batch_start(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = original(group, *args, **kwargs)
        ledger.begin_batch(group)
        return result

    return batch_start


def _batch_end(original: Method) -> Method:
    def batch_end(group: Any, /, *args: Any, **kwargs: Any) -> Any:
        batch = ledger.take_batch(group)
        work = original(group, *args, **kwargs)
        ledger.end_batch(batch, work)
        return work

    return batch_end
