"""Which process groups a rank's threads use, as far as their Python frames show."""

import sys
import threading
from collections.abc import Iterator
from contextlib import suppress
from types import FrameType
from typing import Any, NamedTuple

from .._protocol.frames import module_of, outwards
from .._protocol.groups import Groups, of_backend
from .._system.pristine import thread, time
from . import communicators, ledger, lingering
from .current import CurrentRank
from .patches import operations

_PARAMETERS = ("group", "process_group", "pg")
_DISTRIBUTED, _CHECKPOINT = "torch.distributed.", "torch.distributed.checkpoint."
_SAVE_PROCESS = f"{_CHECKPOINT}_async_process_executor"  # that process has a group of its own
_ATTRIBUTE_DEPTH = 2  # as in `self.saver.group`


class Use(NamedTuple):
    """As in Progress."""

    inside: Groups
    used: Groups
    threads: bool
    call: str


def look(main_thread: int) -> Use:
    live = {id(group): group for group in communicators.groups()}
    used: Groups = frozenset()
    working = False
    for each, top in own_threads():
        if not _is_within(top, _DISTRIBUTED) and lingering.only_waits(each, top, may_listen=True):
            continue
        groups = _groups_of(top, live) if live else []
        for keys in map(communicators.keys, groups):
            # Of a group that has both backends, a save takes Gloo.
            used |= of_backend("gloo", keys) or frozenset(keys)
        matters = bool(groups) or not each.daemon
        working |= matters and module_of(top) != communicators.C10D
    main = sys._current_frames().get(main_thread)
    work = operations.work_awaited_in(main) if main else None
    main = main and operations.outside(main)
    called = _argument(main, live) if main and live else None
    call = main.f_code.co_name if main and module_of(main) == communicators.C10D else ""
    call = call or ("" if work is None else ledger.name_of(work))
    return Use(frozenset(communicators.keys(called) if called else ()), used, working, call)


def await_checkpoints(rank: CurrentRank, failing: bool) -> None:
    """After a failure or a stop, let an async_save end before its group or its process does."""
    is_cut_short = failing or rank.stopping or rank.pending.has_stopped
    deadline = time.monotonic() + rank.spec.shutdown_timeout
    while is_cut_short and time.monotonic() < deadline:
        others = (top for each, top in own_threads() if each.ident != thread.get_ident())
        if not any(_is_within(top, _CHECKPOINT) for top in others):
            break
        time.sleep(0.02)


def checkpoint_reads_gpu() -> bool:
    """Whether a thread is in a distributed checkpoint whose tensors are not all copied yet."""
    stacks = (frame for _, top in own_threads() for frame in outwards(top))
    saves = (frame for frame in stacks if module_of(frame).startswith(_CHECKPOINT))
    return any(_is_on_gpu(frame.f_locals.get("state_dict")) for frame in saves)


def _is_on_gpu(state: Any, depth: int = 6) -> bool:
    if depth and isinstance(state, dict | list | tuple):
        parts = list(state.values() if isinstance(state, dict) else state)
        return any(_is_on_gpu(part, depth - 1) for part in parts)
    return isinstance(state, sys.modules["torch"].Tensor) and state.is_cuda


def own_threads() -> Iterator[tuple[threading.Thread, FrameType]]:
    """Not those that native code started: autograd's work for the main thread."""
    tops = sys._current_frames()
    for each in list(threading._active.values()):  # type: ignore[attr-defined]
        is_own = each is not threading.main_thread() and type(each).__name__ != "_DummyThread"
        if is_own and (top := tops.get(each.ident)):
            yield each, operations.outside(top)


def _is_within(top: FrameType, package: str) -> bool:
    return any(module_of(frame).startswith(package) for frame in outwards(top))


def _argument(frame: FrameType, live: dict[int, Any]) -> Any:
    """The group that this function of torch.distributed was given."""
    module = module_of(frame)
    given = frame.f_locals if module.startswith(_DISTRIBUTED) and module != _SAVE_PROCESS else {}
    values = [given[name] for name in _PARAMETERS if name in given]
    named = [live[id(value)] for value in values if id(value) in live]
    if named or all(value is not None for value in values):
        return named[0] if named else None
    return communicators.default_group()


def _groups_of(top: FrameType, live: dict[int, Any]) -> list[Any]:
    """Inside torch, the group that was passed. Else those that the thread's code can name."""
    passed = [group for frame in outwards(top) if (group := _argument(frame, live))]
    found = set()
    for frame in outwards(top):
        if not module_of(frame).startswith(("torch.", "threading", "concurrent.")):
            found |= live.keys() & set(map(id, _named_by(frame)))
    return [live[each] for each in found] + passed[-1:]


def _named_by(frame: FrameType) -> list[Any]:
    names = frame.f_code.co_names
    found = level = [*list(frame.f_locals.values()), *map(frame.f_globals.get, names)]
    for _ in range(_ATTRIBUTE_DEPTH):
        level = [own[name] for own in map(_attributes, level) for name in names if name in own]
        found = found + level
    return found


def _attributes(value: object) -> dict[str, Any]:
    """Without running any of the script's code."""
    with suppress(Exception):
        return dict.copy(object.__getattribute__(value, "__dict__"))
    return {}
