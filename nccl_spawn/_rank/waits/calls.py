"""Reads from a thread's top frame which call of the ledger's it is in."""

from types import CodeType, FrameType
from typing import Any

from . import ledger

codes: set[CodeType] = set()  # of the functions that stand in for torch's
files: set[str] = {ledger.__file__}  # frames that torch's launchers do not show


def outside(top: FrameType) -> FrameType:
    """The frame that would be on top without us."""
    return (top.f_back or top) if top.f_code in codes else top


def unreturned(top: FrameType) -> list[ledger.Call]:
    """NCCL's first use of a route blocks until the peer uses it."""
    given = top.f_locals if top.f_code in codes else {}
    entries = given.get("batch") or [given.get("entry")]
    return [ledger.Call(*entry) for entry in entries if entry]


def awaited_work(top: FrameType) -> tuple[Any, float] | None:
    """With the time at which the wait began. Not if it has a timeout, after which it goes on."""
    given = top.f_locals if top.f_code in codes and top.f_code.co_name == "wait" else {}
    if "began" not in given or given["args"] or given["kwargs"]:
        return None
    return given["work"], given["began"]
