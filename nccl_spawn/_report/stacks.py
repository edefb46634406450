"""Turns the ranks' stacks into a picture of a hang."""

from collections import defaultdict
from collections.abc import Collection, Mapping

from .._policy.waits import Absence, absences
from .._protocol.frames import without_launcher
from .._protocol.messages import Frame, Stack
from . import wording

_DEPTH = 12


def render(frames: tuple[Frame, ...]) -> str:
    import linecache

    shown = without_launcher(frames)
    lines = []
    for index, frame in enumerate(shown):
        if _DEPTH // 2 <= index < len(shown) - _DEPTH // 2:
            lines += ["    ..."] * (index == _DEPTH // 2)
            continue
        lines.append(f'    File "{frame.file}", line {frame.line}, in {frame.function}')
        if source := linecache.getline(frame.file, frame.line).strip():
            lines.append(f"      {source}")
    return "\n".join(wording.printable(line) for line in lines)


def picture(stacks: Mapping[int, Stack | None], silent: Collection[int]) -> str:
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
    return list(dict.fromkeys(map(_finding, absences(known))))[:4]


def _finding(absence: Absence) -> str:
    one = len(absence.entered) == 1
    if absence.group.backend == "gloo":
        verb = "waits in" if one else "wait in"
    else:  # NCCL's count means queued
        verb = "has queued" if one else "have queued"
    places = defaultdict(list)
    for rank, place in absence.absent.items():
        places[place].append(rank)
    absent = "; ".join(
        f"{wording.ranks(ranks)} never entered it and "
        + (f"{'is' if len(ranks) == 1 else 'are'} at {place}" if place else "ended its work")
        for place, ranks in places.items()
    )
    group = "" if absence.group.name == "0" else f" of group {absence.group.name}"
    who = wording.ranks(absence.entered)
    return f"{who} {verb} collective {absence.collective}{group}; {absent}"
