"""The picture of a job: who waits for whom, and then where each rank is."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence

from .._policy.state import RankView, Worker
from .._policy.waits.verdicts import Hang
from .._protocol import frames
from .._protocol.messages import Frame, Stack, Thread
from . import causes, hang_text, stacks, wording

_KINDS_SHOWN = 8
_HELPERS_SHOWN = 4


def draw(views: Sequence[RankView], hang: Hang, in_depth: bool = False) -> str:
    """Equal ranks are drawn once, and the likely cause comes last.

    `in_depth`: the threads and workers of each rank that may yet move are shown.
    """
    waiting = {rank for wait in hang.waits if wait.blocked for rank in wait.ranks}
    awaited = set().union(*{id(wait.awaited): wait.awaited for wait in hang.waits}.values())
    culprits = awaited - waiting
    if not culprits and not hang.is_deadlock:  # a thread of theirs may be why that is not proven
        culprits = awaited
    alike = defaultdict(list)
    shared = stacks.shared_depth([each.stack.frames for each in views if each.stack])
    for each in views:
        rank = each.standing.rank
        is_open = rank in culprits or (in_depth and rank not in waiting)
        alike[_one_rank(each, is_open, shared)].append(rank)
    kinds = list(alike.items())
    if len(kinds) > _KINDS_SHOWN:
        kinds.sort(key=lambda kind: culprits.isdisjoint(kind[1]))
    lines = [f"  {line}" for line in hang_text.findings(hang, views)]
    lines += [f"  {wording.ranks(ranks)}{text}" for text, ranks in kinds[:_KINDS_SHOWN]]
    if rest := [rank for _, ranks in kinds[_KINDS_SHOWN:] for rank in ranks]:
        lines.append(f"  and {len(rest)} more ranks, in {len(kinds) - _KINDS_SHOWN} other places")
    lines += (f"  {line}" for line in causes.of(views, hang))
    return "\n".join([*lines, *hang_text.tracebacks(hang.handling)])


def _one_rank(view: RankView, in_depth: bool, shared: int | None) -> str:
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
    lines = [f"{note}:", stacks.folded(stack.frames, shared)]
    threads = (each for each in stack.threads if _matters(each, view, in_depth))
    lines += _helpers((f"its thread {_short(each.name)!r}", each.frames) for each in threads)
    if in_depth or frames.may_await_a_worker(stack.frames):
        lines += _workers(view.workers, stack)
    return "\n".join(lines)


def _matters(thread: Thread, view: RankView, in_depth: bool) -> bool:
    """A library's, only if it stands in the way of a proof or may be what the rank waits for."""
    sighting, main = view.standing.seen.sighting, view.stack.frames if view.stack else ()
    if thread.shares_a_group or (thread.may_act and sighting and sighting.blocked):
        return True
    is_awaited = any(frame.file.endswith("/threading.py") for frame in main[-1:])
    is_plumbing = not frames.where(thread.frames)
    return in_depth and (stacks.has_script(thread.frames) or (is_awaited and not is_plumbing))


def _workers(workers: Sequence[Worker], stack: Stack) -> list[str]:
    """Idle ones and other programs only if it is waiting for a worker."""
    is_awaited = frames.may_await_a_worker(stack.frames)
    shown = (w for w in workers if is_awaited or stacks.has_script(_since_its_start(w.frames)))
    lines = _helpers((_kind_of(each), each.frames) for each in shown)
    if is_awaited and any(not (each.frames or each.command) for each in workers):
        lines.append("    a worker does not answer; its GIL is likely held (kill -URG shows where)")
    programs = (w.command for w in workers if w.command and "multiprocess" not in w.command)
    listed = [f"    its child: {_short(command)}" for command in dict.fromkeys(programs)]
    return lines + listed[:_HELPERS_SHOWN]


def _kind_of(worker: Worker) -> str:
    is_loaders = any(frame.function.endswith("worker_loop") for frame in worker.frames)
    return "its data loader's worker" if is_loaders else "its worker"


def _short(text: str) -> str:
    return wording.printable(text, 100)


def _since_its_start(stack: tuple[Frame, ...]) -> tuple[Frame, ...]:
    """A forked worker still has the frames of the rank that started it."""
    starts = [index for index, frame in enumerate(stack) if frame.function == "_bootstrap"]
    return stack[starts[-1] :] if starts else stack


def _helpers(named: Iterable[tuple[str, tuple[Frame, ...]]]) -> list[str]:
    """Those that run the script's own code first. A library's takes one line."""
    texts: Counter[str] = Counter()
    trimmed = ((name, _since_its_start(stack)) for name, stack in named)
    for name, own in sorted(trimmed, key=lambda pair: not stacks.has_script(pair[1])):
        if stacks.has_script(own):
            texts[f"{name}:\n" + textwrap.indent(stacks.folded(own), "  ")] += 1
        elif own:
            texts[f"{name}: {stacks.one_line(own)}"] += 1
    lines = [f"    {f'{n} times ' * (n > 1)}{text}" for text, n in texts.items()]
    return lines[:_HELPERS_SHOWN] + ["    and more"] * (len(lines) > _HELPERS_SHOWN)
