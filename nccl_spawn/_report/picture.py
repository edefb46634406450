"""The picture of a job: who waits for whom, and then where each rank is."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from .._policy.state import RankView
from .._policy.waits.verdicts import Hang
from .._protocol.messages import Frame
from . import hang_text, stacks, wording

_KINDS_SHOWN = 8
_HELPERS_SHOWN = 4


def draw(views: Sequence[RankView], hang: Hang) -> str:
    """Equal ranks are drawn once, and an error that is the likely cause comes last."""
    waiting = {rank for wait in hang.waits if wait.blocked for rank in wait.ranks}
    awaited = set().union(*{id(wait.awaited): wait.awaited for wait in hang.waits}.values())
    culprits = awaited - waiting
    if not culprits and not hang.is_deadlock:  # a thread of theirs may be why that is not proven
        culprits = awaited
    alike = defaultdict(list)
    for each in views:
        rank = each.standing.rank
        alike[_one_rank(each, in_depth=rank in culprits or bool(each.loaders))].append(rank)
    kinds = list(alike.items())
    if len(kinds) > _KINDS_SHOWN:
        kinds.sort(key=lambda kind: culprits.isdisjoint(kind[1]))
    lines = [f"  {line}" for line in hang_text.findings(hang, views)]
    lines += [f"  {wording.ranks(ranks)}{text}" for text, ranks in kinds[:_KINDS_SHOWN]]
    if rest := [rank for _, ranks in kinds[_KINDS_SHOWN:] for rank in ranks]:
        lines.append(f"  and {len(rest)} more ranks, in {len(kinds) - _KINDS_SHOWN} other places")
    return "\n".join([*lines, *hang_text.tracebacks(hang.handling)])


def _one_rank(view: RankView, in_depth: bool) -> str:
    """What follows its number."""
    stack, end = view.stack, view.end
    if end:
        return ": finished" if end.end == "finished" else f": ended with {_short(end.summary)}"
    if view.standing.gone and not (stack and stacks.has_script(stack.frames)):
        return ": finished, and is ending its groups or its process"
    if view.silent and not stack:
        return ": no answer from its watchdog; it is paused, or the GIL is held"
    if not stack or not stack.frames:
        return ": no Python stack (starting, exiting, stopped or not Python)"
    note = " (no answer from its watchdog; the GIL is likely held)" * view.silent
    lines = [f"{note}:", stacks.folded(stack.frames)]
    if in_depth:
        lines += _helpers((f"its thread {_short(name)!r}", each) for name, each in stack.threads)
        lines += _helpers(("its data loader's worker", each) for each in view.loaders)
    return "\n".join(lines)


def _short(text: str) -> str:
    return wording.printable(text, 100)


def _since_its_start(frames: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """A forked worker still has the frames of the rank that started it."""
    starts = [index for index, frame in enumerate(frames) if frame.function == "_bootstrap"]
    return frames[starts[-1] :] if starts else frames


def _helpers(named: Iterable[tuple[str, tuple[Frame, ...]]]) -> list[str]:
    """Those that run the script's own code first. A library's takes one line."""
    texts: Counter[str] = Counter()
    trimmed = ((name, _since_its_start(frames)) for name, frames in named)
    for name, own in sorted(trimmed, key=lambda pair: not stacks.has_script(pair[1])):
        if stacks.has_script(own):
            texts[f"{name}:\n" + textwrap.indent(stacks.folded(own), "  ")] += 1
        elif own:
            texts[f"{name}: {stacks.one_line(own)}"] += 1
    lines = [f"    {f'{n} times ' * (n > 1)}{text}" for text, n in texts.items()]
    return lines[:_HELPERS_SHOWN] + ["    and more"] * (len(lines) > _HELPERS_SHOWN)
