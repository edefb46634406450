"""Whether another thread might yet free the main thread, by an operation of its own.

Most jobs have idle threads, of a DataLoader, a progress bar or a logger, so their mere presence
must not hide a deadlock. The script's own thread is ruled out by the names in its code, and a
library's only if we know it: any other may call the script back.
"""

import sys
import threading
from collections.abc import Collection, Iterator
from types import BuiltinFunctionType, CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from ..._protocol import frames
from ..._protocol.frames import module_of, outwards
from ..._protocol.messages import Thread
from . import calls, ledger

_HARMLESS = (
    *("tqdm.", "rich.live", "rich.progress", "torch.utils.data._utils.pin_memory"),
    *("tensorboard.summary.writer.", "tensorboardX.", "wandb.", "sentry_sdk."),
    *("torch._inductor.compile_worker.", "filelock.", "multiprocess.queues"),
    *("lightning.pytorch.callbacks.progress.", "pytorch_lightning.callbacks.progress."),
    *("lightning.fabric.strategies.launchers.", "lightning_fabric.strategies.launchers."),
)
# Their threads do only what another thread hands them, or nothing that could reach a group.
_PASSIVE = ("multiprocessing.", "concurrent.futures.", "logging.", "subprocess")
_PLAIN = (type(None), bool, int, float, str, bytes, range, threading.Event, type(threading.Lock()))
_PLAIN_MODULES = ("_io", "io", "pathlib", "logging", "datetime", "psutil", "pynvml")
_HIDING = {"__import__", "import_module", "modules", "eval", "exec", "globals"}


def tops(main_thread: int | None) -> dict[int, FrameType]:
    """Of each thread but the main one and ours."""
    return {
        ident: top
        for ident, top in sys._current_frames().items()
        if ident != main_thread and not frames.is_ours([*outwards(top)][-1].f_code.co_filename)
    }


def listed(main_thread: int) -> Iterator[Thread]:
    known, books = dict(threading._active), ledger.books()  # type: ignore[attr-defined]
    for ident, top in tops(main_thread).items():
        thread, stack = known.get(ident), list(outwards(top))
        shares = any(book.threads.get(ident) and main_thread in book.threads for book in books)
        may_act = not calls.awaited_work(top) and _may_act(stack)
        name, is_daemon = (thread.name, thread.daemon) if thread else ("native", True)
        yield Thread(name, frames.stack_of(top), is_daemon, may_act, shares)


def waiting(main_thread: int) -> dict[int, tuple[Any, float]]:
    """Those that await a Work, with it and since when."""
    found = ((ident, calls.awaited_work(top)) for ident, top in tops(main_thread).items())
    return {ident: awaited for ident, awaited in found if awaited}


def may_act(main_thread: int, but: Collection[int]) -> bool:
    others = (top for ident, top in tops(main_thread).items() if ident not in but)
    return any(_may_act(list(outwards(top))) for top in others)


def _may_act(stack: list[FrameType]) -> bool:
    own = [frame for frame in stack if not frames.is_standard(frame.f_code.co_filename)]
    # Such as an event loop or a scheduler, which has more to run than what we see of it now.
    first = next((frame for frame in reversed(stack) if module_of(frame) != "threading"), None)
    if first and first not in own and not module_of(first).startswith(_PASSIVE):
        return True
    if any(map(_has_more_to_do, stack)):
        return True
    if own and frames.is_library(own[-1].f_code.co_filename):  # by the code that it was started in
        scripts = [frame for frame in own if not frames.is_library(frame.f_code.co_filename)]
        return not module_of(own[-1]).startswith(_HARMLESS) or any(map(_may_reach_a_group, scripts))
    if own:
        return any(map(_may_reach_a_group, own))
    for frame in stack:
        if isinstance(timer := frame.f_locals.get("self"), threading.Timer):
            return not all(_is_plain(each, set()) for each in (timer.function, *timer.args))
    return first is None


def _has_more_to_do(frame: FrameType) -> bool:
    """Whether it is a pool's, with a task or a callback that is to follow the present one."""
    match module_of(frame), frame.f_code.co_name:
        case "concurrent.futures.thread", "_worker" if task := frame.f_locals.get("work_item"):
            return bool(task.future._done_callbacks) or not frame.f_locals["work_queue"].empty()
        case "concurrent.futures.process", "run":
            return bool(frame.f_locals["self"].pending_work_items)
        case "multiprocessing.pool", "_handle_results":
            return bool(frame.f_locals["cache"])
    return False


def _may_reach_a_group(frame: FrameType) -> bool:
    """Unless everything that it can name is known to be harmless."""
    if frames.is_library(frame.f_code.co_filename):
        return not module_of(frame).startswith(_PLAIN_MODULES)
    names = _names(frame.f_code)
    values = [*frame.f_locals.values(), *map(frame.f_globals.get, names)]
    seen: set[int] = set()
    return _imports(frame.f_code) or not all(_is_plain(each, seen) for each in values)


def _is_plain(value: object, seen: set[int]) -> bool:
    if type(value) in _PLAIN or id(value) in seen:
        return True
    seen.add(id(value))
    if type(value) in (list, tuple, set, dict):
        parts = list(value.values() if isinstance(value, dict) else value)  # type: ignore[call-overload]
        return all(_is_plain(part, seen) for part in parts)
    package = _origin(value).partition(".")[0]
    if type(value) in (ModuleType, BuiltinFunctionType, FunctionType, type):
        if package in sys.stdlib_module_names or package in _PLAIN_MODULES:
            return True
        return type(value) is FunctionType and _calls_only_plain(value, seen)
    return package in _PLAIN_MODULES


def _calls_only_plain(function: FunctionType, seen: set[int]) -> bool:
    values = [*map(function.__globals__.get, _names(function.__code__)), function.__defaults__]
    values += (cell.cell_contents for cell in function.__closure__ or ())
    return not _imports(function.__code__) and all(_is_plain(each, seen) for each in values)


def _imports(code: CodeType) -> bool:
    """Whether it may get at something that its names do not show."""
    import dis

    imported = (each.argval for each in dis.get_instructions(code) if each.opname == "IMPORT_NAME")
    is_foreign = any(name.partition(".")[0] not in sys.stdlib_module_names for name in imported)
    return is_foreign or not _HIDING.isdisjoint(_names(code))


def _names(code: CodeType) -> set[str]:
    inner = (_names(each) for each in code.co_consts if isinstance(each, CodeType))
    return set(code.co_names).union(*inner)


def _origin(value: object) -> str:
    """The module that it is, or comes from. This runs none of the script's code."""
    kind = type(value)
    if kind is ModuleType:
        return str(vars(value).get("__name__"))
    return str((value if kind in (FunctionType, BuiltinFunctionType, type) else kind).__module__)
