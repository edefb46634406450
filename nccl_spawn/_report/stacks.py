"""Turns the ranks' stacks into a picture of a hang."""

import re
from collections import defaultdict
from collections.abc import Mapping

from .._protocol import frames as framing
from .._protocol.messages import Frame, Stack
from . import wording

_DEPTH = 12
_POINT_TO_POINT = {"send", "recv", "isend", "irecv", "batch_isend_irecv"}
_FRAME = re.compile(r'  File "(.*)", line (\d+) in (.*)')


def parse_dump(text: str, thread: int | None) -> tuple[Frame, ...]:
    """One thread's frames from faulthandler's output. None: the thread that had the signal."""
    wanted = "Current thread" if thread is None else f"0x{thread:016x}"
    for block in reversed(text.split("\n\n")):
        if wanted in block:
            found = _FRAME.findall(block[block.rindex(wanted) :])
            return tuple(Frame(file, int(line), name) for file, line, name in reversed(found))
    return ()


def render(frames: tuple[Frame, ...]) -> str:
    import linecache

    shown = framing.without_launcher(frames)
    lines = []
    for index, frame in enumerate(shown):
        if _DEPTH // 2 <= index < len(shown) - _DEPTH // 2:
            lines += ["    ..."] * (index == _DEPTH // 2)
            continue
        lines.append(f'    File "{frame.file}", line {frame.line}, in {frame.function}')
        if source := linecache.getline(frame.file, frame.line).strip():
            lines.append(f"      {source}")
    return "\n".join(wording.printable(line) for line in lines)


def picture(stacks: Mapping[int, Stack | None], silent: set[int]) -> str:
    """The findings, then each distinct stack once. `silent` ranks' watchdogs did not answer."""
    alike = defaultdict(list)
    for rank, stack in sorted(stacks.items()):
        alike[render(stack.frames) if stack else "", rank in silent].append(rank)
    lines = [f"  {finding}" for finding in findings(stacks)]
    for (text, no_answer), ranks in alike.items():
        note = " (no answer from its watchdog; the GIL is likely held)" if no_answer else ""
        lines.append(f"  {wording.ranks(ranks)}{note}:\n{text}" if text else _no_stack(ranks))
    return "\n".join(lines)


def _no_stack(ranks: list[int]) -> str:
    return f"  {wording.ranks(ranks)}: no Python stack (starting, exiting, stopped or not Python)"


def findings(stacks: Mapping[int, Stack | None]) -> list[str]:
    known = {rank: stack for rank, stack in sorted(stacks.items()) if stack}
    keys = dict.fromkeys(key for stack in known.values() for key in stack.counts)
    found = (_finding(key, {r: s for r, s in known.items() if key in s.counts}) for key in keys)
    return list(dict.fromkeys(filter(None, found)))[:4]


def _finding(key: str, members: Mapping[int, Stack]) -> str | None:
    backend, name, *_ = key.split(":")
    lowest = min(stack.counts[key] for stack in members.values())
    behind = {rank: stack for rank, stack in members.items() if stack.counts[key] == lowest}
    ahead = {rank: stack for rank, stack in members.items() if rank not in behind}
    if not ahead:
        return None
    places = defaultdict(list)
    for rank, stack in behind.items():
        places[framing.where(stack.frames)].append(rank)
    one = len(ahead) == 1
    if backend == "gloo":
        # Its count includes sends and receives, so believe it only where the stacks agree.
        if not all(_in_collective(stack) for stack in ahead.values()):
            return None
        if any(framing.where(stack.frames) in places for stack in ahead.values()):
            return None
        if {stack.counts[key] for stack in ahead.values()} != {lowest + 1}:
            return None
        verb = "waits in" if one else "wait in"
    else:  # NCCL's count means queued
        verb = "has queued" if one else "have queued"
    group = "" if name == "0" else f" of group {name}"
    absent = "; ".join(
        f"{wording.ranks(ranks)} never entered it and "
        + (f"{'is' if len(ranks) == 1 else 'are'} at {place}" if place else "ended its work")
        for place, ranks in places.items()
    )
    return f"{wording.ranks(ahead)} {verb} collective {lowest + 1}{group}; {absent}"


def _in_collective(stack: Stack) -> bool:
    top = stack.frames[-1] if stack.frames else Frame("", 0, "")
    within = re.search(r"/torch/(distributed|autograd|nn/parallel)/", top.file)
    return bool(within) and top.function not in _POINT_TO_POINT
