"""The last screen: echoes and clean-up first, the cause at the very end."""

import re
from collections import defaultdict
from collections.abc import Iterable

from .._policy.outcome import Blame, Outcome, RankEnd
from .._protocol import frames
from .._system import signals
from .._system.sweep import Leftover
from . import causes, hang_text, stacks, wording
from .console import Console

_LISTED = 8
_PLACES = 3
_OUR_FAULT = "the supervisor itself failed: "


def show_aftermath(outcome: Outcome, console: Console) -> None:
    """Everything but the cause."""
    show_clean_up(outcome, console)
    show_echoes(outcome, console)


def show_echoes(outcome: Outcome, console: Console) -> None:
    """What has befallen the job's other ranks."""
    if outcome.nodes_with_survivors:
        where = wording.numbered("node", outcome.nodes_with_survivors)
        console.say(f"processes of the job outlived SIGKILL on {where}", alarm=True)
    for cause in outcome.causes:
        if cause.kind == "lost" and cause != outcome.cause:
            console.say(cause.text)
    for rank in outcome.ranks:
        for note in rank.notes if rank.end == "stopped" else ():
            console.say(f"rank {rank.rank} {wording.printable(note)}")
    killed = [rank.rank for rank in outcome.ranks if rank.end == "killed"]
    if killed and outcome.cause.kind == "success":
        console.say(f"warning: {wording.ranks(killed)} finished, then hung at exit; killed")
    elif killed:
        console.say(f"{wording.ranks(killed)} had to be killed")
    if hidden := [rank.rank for rank in outcome.failures if rank.is_hidden]:
        console.say(f"the wrapper of {wording.ranks(hidden)} has exited with 0, after a failure")
    for wrapper in outcome.wrappers[:1]:
        error = wording.clipped(wrapper.traceback).rstrip("\n")
        console.say(f"the script that started the ranks (pid {wrapper.pid}) then raised\n{error}")
    groups = _alike(outcome)[outcome.cause.kind == "failure" and not outcome.early_exit :]
    echoes = [rank for group in groups for rank in group if _is_echo(rank, outcome)]
    for group in reversed(groups):
        if not _is_echo(group[0], outcome):
            console.say(_failure(group, outcome, "also "))
    if echoes:
        who = wording.ranks(rank.rank for rank in echoes)
        error = re.sub(r"\[\S+:\d+\] ", "", echoes[0].summary)  # a line of Gloo's own source
        console.say(f"{who} lost contact with a peer: {wording.printable(error, 100)}")


def _is_echo(rank: RankEnd, outcome: Outcome) -> bool:
    """Also if it was a signal's handler that needed the failed rank, as Lightning's does."""
    is_later = rank.blame == Blame.AFTER_STOP and outcome.cause.kind == "failure"
    is_backends = re.search(r"gloo/transport|Dist(Backend|Network)Error", rank.summary)
    return rank.blame == Blame.COMMUNICATION or bool(is_later and is_backends)


def stuck_errors(outcome: Outcome) -> list[str]:
    """The errors behind a hang, which never got out of their ranks."""
    hang = outcome.cause.hang
    handling = {rank.rank: rank.handled for rank in outcome.ranks if rank.handled}
    return hang_text.tracebacks(sorted({**handling, **dict(hang.handling if hang else ())}.items()))


def show_cause(outcome: Outcome, console: Console) -> None:
    if outcome.cause.kind == "failure" and not outcome.early_exit:
        for error in stuck_errors(outcome):
            console.say(error)
        console.say(_failure(_alike(outcome)[0], outcome, ""), alarm=not outcome.latecomers)
        show_latecomers(outcome, console)
    elif outcome.cause.kind != "success":
        history = causes.of_history(outcome.cause.hang) if outcome.cause.hang else []
        lines = [headline(outcome), *(f"  {each}" for each in history), *stuck_errors(outcome)]
        console.say("\n".join(lines), alarm=True)


def show_latecomers(outcome: Outcome, console: Console) -> None:
    alike = defaultdict(list)
    for rank in outcome.ranks:
        if rank.rank in outcome.latecomers:
            alike[stacks.folded(rank.found)].append(rank.rank)
    lines = [f"  {wording.ranks(ranks)}:\n{stack}" for stack, ranks in alike.items()]
    if lines:
        console.say("\n".join([headline(outcome), *lines[:_PLACES]]), alarm=True)


def _timed_out(outcome: Outcome) -> str:
    first = outcome.failures[0]
    [late] = (each for each in outcome.ranks if each.rank == outcome.latecomers[0])
    how = "was aborted, likely at its group's timeout," if first.wait_before_abort else "timed out"
    which = "which" if len(outcome.latecomers) == 1 else f"of which rank {late.rank}"
    place = wording.printable(frames.where(late.found))
    return (
        f"rank {first.rank} {how} while it waited for {wording.ranks(outcome.latecomers)}, "
        f"{which} was {f'at {place}' if place else 'outside the script'}"
    )


def _alike(outcome: Outcome) -> list[list[RankEnd]]:
    """Failed ranks, with equal failures together and the likeliest cause first."""
    groups = defaultdict(list)
    for rank in outcome.failures:
        groups[rank.traceback or (rank.summary, rank.stack)].append(rank)
    return list(groups.values())


def headline(outcome: Outcome) -> str:
    cause = outcome.cause
    if cause.hang:
        return "stopped at a hang: " * (cause.kind == "hang") + hang_text.summary(cause.hang)
    if outcome.latecomers:
        return _timed_out(outcome)
    if cause.kind == "failure":
        return _what_happened(outcome.failures[:1], outcome, "")
    if cause.kind == "signal":
        target = "" if cause.rank is None else f", sent to rank {cause.rank}"
        return f"stopped by {signals.name(cause.signum or 0)}{target}{cause.text}"
    fixed = {
        "success": "every rank finished" if outcome.status is None else "the command succeeded",
        "timeout": "stopped at its timeout",
        "caller": "stopped by the caller's exception or exit",
        "launch": "error: ",
        "internal": _OUR_FAULT,
    }
    return fixed.get(cause.kind, "") + cause.text


def processes(listed: Iterable[Leftover]) -> str:
    lines = [f"\n  pid {each.pid}: {wording.printable(each.command)}" for each in listed]
    more = f"\n  and {len(lines) - _LISTED} more" if len(lines) > _LISTED else ""
    return "".join(lines[:_LISTED]) + more


def leak_text(outcome: Outcome) -> str:
    return (
        "these processes of the job outlived SIGKILL. They are likely stuck in a driver or a "
        f"file system (state D), or belong to another user:{processes(outcome.survivors)}"
    )


def show_clean_up(outcome: Outcome, console: Console) -> None:
    """Of this node."""
    if outcome.leftovers:
        console.say(f"warning: ended what the job left behind:{processes(outcome.leftovers)}")
    if outcome.survivors:
        console.say(leak_text(outcome), alarm=True)
    for cause in outcome.causes:
        if cause.kind == "internal" and cause != outcome.cause:
            console.say(_OUR_FAULT + cause.text)
    if outcome.gpus:
        parts = (wording.gpu(gpu.number, gpu.state, gpu.detail) for gpu in outcome.gpus)
        console.say(f"memory: {', '.join(parts)}")


def _what_happened(group: list[RankEnd], outcome: Outcome, also: str) -> str:
    first = group[0]
    who = wording.ranks(rank.rank for rank in group)
    if len(group) == 1:
        host = f" on {first.host}" if len({rank.host for rank in outcome.ranks} - {""}) > 1 else ""
        who += f" (pid {first.pid}{host})"
    if first.end == "hung" and not first.unfinished:
        return f"{who} {also}hung in destroy_process_group"
    kind = wording.printable(first.summary.partition(":")[0])
    if first.end == "raised":
        return f"{who} {also}raised {kind}"
    if first.traceback:
        return f"{who} {also}ended with exit code {first.exit_code}, after {kind}"
    return f"{who} {also}ended with {first.summary}"


def error_behind_exit(rank: RankEnd) -> str:
    """Not the whole traceback: a script that handles an error has mostly printed that itself."""
    own = frames.innermost_own(rank.stack)
    return (stacks.render((own,)) + "\n" if own else "") + wording.printable(rank.summary, 300)


def _failure(group: list[RankEnd], outcome: Outcome, also: str) -> str:
    first = group[0]
    lines = [_what_happened(group, outcome, also)]
    if first.traceback and first.end == "exited":
        lines.append(error_behind_exit(first))
    elif first.traceback:
        lines.append(wording.clipped(first.traceback).rstrip("\n"))
    elif first.stack:
        lines.append(stacks.render(first.stack))
    return "\n".join(lines + [f"  {note}" for note in first.notes])
