"""What is done to free a rank: the least that may help first, and more only if no work is at risk.

Gloo is cut one group at a time. NCCL can only be aborted in the whole job, by abort_round.py.
"""

from typing import NamedTuple

from .._protocol.groups import Groups, of_backend
from .._protocol.messages import Cut, Why
from .state import RankState
from .waits import Activity, Stranding

SETTLE = 0.5  # for one step to take effect, and to believe that the threads are done


class Scene(NamedTuple):
    now: float
    since: float  # the grace began
    stranding: Stranding
    activity: Activity
    worked_at: float | None

    @property
    def is_quiet(self) -> bool:
        return self.worked_at is None or self.now >= self.worked_at + SETTLE


def last_effect(rank: RankState) -> float:
    """Up to NCCL 2.25 an abort takes 0.2 s for each queued collective, and goes on meanwhile."""
    is_aborting = rank.abort_at is not None and not rank.aborted
    return max(rank.forced_at or 0, rank.busy_at if is_aborting else 0)


def free(rank: RankState, why: Why, stranded: Groups, scene: Scene) -> tuple[RankState, Cut | None]:
    if why.reason == "deaf" and (rank.reported_at is None or rank.reported_at < scene.since):
        # Its watchdog is silent. An order would wait for it, and might by then be a wrong one.
        return _spend(rank, scene), None
    if why.reason == "grace":
        return _at_the_last(rank, why, scene)
    if why.reason == "deaf":
        return _while_deaf(rank, why, scene)
    if why.reason == "draining" or of_backend("nccl", stranded):
        rank = _ask_for_abort(rank, why, scene)
    gloo = of_backend("gloo", stranded)
    # The GPU may well be what it waits for, and that is freed first.
    if not gloo or (rank.progress.busy and not rank.progress.inside):
        return rank, None
    return _cut(rank, Cut(gloo, why, scene.is_quiet and _has_settled(rank, gloo, scene)), scene)


def _while_deaf(rank: RankState, why: Why, scene: Scene) -> tuple[RankState, Cut | None]:
    progress = rank.progress
    if progress.busy and _can_abort(rank, scene):
        return _ask_for_abort(rank, why, scene), None
    if rank.abort_at is not None and scene.now < last_effect(rank) + SETTLE:
        return rank, None
    suspects = of_backend("gloo", scene.stranding.suspects(progress)) - scene.activity.used
    if not scene.is_quiet or not _has_settled(rank, suspects, scene):
        return _cut(rank, Cut(suspects, why), scene)
    if of_backend("nccl", progress.inside):  # it may be inside NCCL's own call
        rank = _ask_for_abort(rank, why, scene)
    return _cut(_spend(rank, scene), Cut(of_backend("gloo", progress.counts), why, True), scene)


def _at_the_last(rank: RankState, why: Why, scene: Scene) -> tuple[RankState, Cut | None]:
    progress, activity = rank.progress, scene.activity
    if progress.busy or (progress.waiting and of_backend("nccl", progress.inside)):
        rank = _ask_for_abort(rank, why, scene)
    if activity.saving or rank.last_chance:
        return rank, None
    # Only once: at some later look, every thread of a healthy save is inside a collective.
    rank = _spend(rank, scene)._replace(last_chance=True)
    spared = activity.used if activity.threads else frozenset()
    groups = of_backend("gloo", progress.counts) - spared
    return _cut(rank, Cut(groups, why, not activity.threads), scene)


def _has_settled(rank: RankState, tried: Groups, scene: Scene) -> bool:
    """Whether these groups have been cut, and that has had its time."""
    has_waited = rank.forced_at is None or scene.now >= rank.forced_at + SETTLE
    return tried <= rank.cut and has_waited


def _can_abort(rank: RankState, scene: Scene) -> bool:
    return rank.abort_at is None or rank.abort_at < scene.since


def _ask_for_abort(rank: RankState, why: Why, scene: Scene) -> RankState:
    is_in_use = why.reason != "grace" and of_backend("nccl", scene.activity.used)
    if is_in_use or not _can_abort(rank, scene):
        return rank
    return rank._replace(wants_abort=rank.wants_abort or why)


def _spend(rank: RankState, scene: Scene) -> RankState:
    return rank._replace(spent_at=scene.now) if rank.spent_at is None else rank


def _cut(rank: RankState, cut: Cut, scene: Scene) -> tuple[RankState, Cut | None]:
    cut = cut._replace(groups=cut.groups - rank.cut, strays=cut.strays and not rank.cut_strays)
    if not cut.groups and not cut.strays:
        return rank, None
    strays = rank.cut_strays or cut.strays
    return rank._replace(cut=rank.cut | cut.groups, cut_strays=strays, forced_at=scene.now), cut
