"""Carries out aborts and cuts, and says so in one line each."""

from collections.abc import Iterable

from ..._protocol.groups import GroupKey, of_backend
from ..._protocol.messages import Cut, WantsAbort, Why
from ..._system.pristine import time
from .. import current
from ..current import CurrentRank, warn
from ..groups import communicators, gpu_work, sockets
from .marking import DRAIN

_NAMED = 4
_REASONS = {
    "stranded": "{who} waits for a peer that will never come",
    "deadlocked": "{who} waits for peers that cannot move either",
    "grace": "the grace is nearly over",
    "signal": "{who} cannot take a signal that would have ended it",
    "asked": "{who} is ending its groups with a collective unfinished",
    "failed": "torch is about to, after an error or a timeout in NCCL",
    "lost": "another node is lost",
    "orphaned": "the launcher is gone",
}


def ask_for_abort(rank: CurrentRank | None) -> None:
    """For the rank's own sake. The whole job must know first, if there is a way to tell it."""
    if rank is None or rank.connection.detached:
        if rank:
            rank.marks.spoil()
        communicators.aborted = True
        abort_nccl(Why("asked"), spoiled=True)
    else:
        rank.send(WantsAbort())  # an orphan's watchdog sees for itself that it drains
        rank.draining_since = time.monotonic()


def carry_out_round(rank: CurrentRank, why: Why) -> None:
    marks = rank.marks
    number = marks.read().announced
    if marks.answered < number:
        marks.answer(number)
    marks.look_for_later_work()
    if communicators.live_nccl() and not marks.is_spoiled and gpu_work.is_stuck(DRAIN):
        marks.spoil()
    # An idle rank that is ending its groups will queue nothing more.
    if marks.is_spoiled or not rank.destroying:
        abort_nccl(why, marks.is_spoiled)
    marks.carried_out = number
    if communicators.has_nccl(communicators.groups()):
        rank.nudge()


def abort_nccl(why: Why, spoiled: bool) -> None:
    keys, targets = communicators.counts(), communicators.live_nccl()
    if not targets:
        return
    for backend in targets:
        communicators.keep_for_good(backend)
    communicators.abort(targets)
    effect = "tensors on the GPU may now hold wrong values"
    effect = effect if spoiled else "it had no work in flight, so its tensors are good"
    warn(f"aborted {_named('NCCL', of_backend('nccl', keys))}, since {_reason(why)}; {effect}")


def cut(order: Cut) -> None:
    done = []
    # Before the cut, so that the main thread knows when it comes back.
    communicators.aborted |= bool(order.groups)
    if sockets.cut_groups(key.name for key in order.groups):
        done.append(_named("Gloo", order.groups))
    if order.the_rest:
        names = (key.name for key in communicators.counts())
        others = communicators.abortable(communicators.groups())
        others = [each for each in others if communicators.kind(each) == "other"]
        communicators.aborted |= bool(others)
        communicators.abort(others)
        if sockets.cut_unlisted(names) or others:
            communicators.aborted = True
            done.append("the groups that cannot be told apart")
        if sockets.cut_stores():
            done.append("its connection to the store")
    if done:
        warn(f"cut {' and '.join(done)}, since {_reason(order.why)}")


def _reason(why: Why) -> str:
    is_own = why.rank is None or (current.rank and current.rank.spec.rank == why.rank)
    return _REASONS[why.reason].format(who="it" if is_own else f"rank {why.rank}")


def _named(backend: str, keys: Iterable[GroupKey]) -> str:
    """As torch names them, where the default group is 0."""
    names = sorted((key.name for key in keys), key=lambda name: (len(name), name))
    more = f" and {len(names) - _NAMED} more" if len(names) > _NAMED else ""
    listed = ", ".join("0 (the default)" if name == "0" else name[:12] for name in names[:_NAMED])
    return f"{backend} group{'s' * (len(names) != 1)} {listed}{more}".rstrip()
