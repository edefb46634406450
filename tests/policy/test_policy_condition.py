"""The state that `nccl-jobs` lists, and its pictures, as lists of events."""

import pytest

from nccl_spawn._policy import actions as a
from nccl_spawn._policy import condition
from nccl_spawn._policy import events as e
from nccl_spawn._protocol import messages as m
from nccl_spawn._protocol.paces import Pace

from story import Story, finishes, raises, says

READY = [says(0, rank, m.Ready(1)) for rank in (0, 1)]


def listed(events=(), at=5, paces=(), **options):
    return condition.of(Story([*READY, *events], seconds=2, **options).state, paces, at)


def test_with_no_group_it_is_starting_and_later_only_running():
    assert [listed(at=at).state for at in (29, 31)] == ["starting", "running"]
    assert listed([says(1, 0, m.Pulse(wait_number=1))], at=31).state == "starting"


def test_the_rate_fades_until_it_is_a_stall():
    found = [listed(at=100 + idle, paces=[Pace(100, 8), Pace(50, 99)]) for idle in (1, 5, 9, 10)]
    assert [each.state for each in found] == ["moving"] * 3 + ["stalled"]
    assert 8 == found[0].rate > found[1].rate > 2 > found[2].rate > 0


def test_only_a_job_that_will_end_is_stopping():
    assert listed(raises(1, 0)).state == "stopping"
    assert listed(raises(1, 0), max_restarts=1).state == "starting"
    assert listed([*raises(1, 0), (1.5, e.StopAsked())], max_restarts=1).state == "stopping"
    assert listed([*finishes(1, 0), *finishes(1, 1)], nodes=2).state == "running"


@pytest.mark.parametrize(("occasion", "dumps"), [("glance", 0), ("visit", 2)])
def test_a_glance_signals_no_silent_rank(occasion, dumps):
    story = Story([*READY, (1, e.PictureAsked(occasion))], seconds=2)
    assert len(story.of_kind(a.Dump)) == dumps
    assert [show.occasion for show in story.of_kind(a.Show)] == ["visit"]


def test_a_job_that_moves_gets_only_a_glance():
    kinds = [condition.picture_for(listed(at=at, paces=[Pace(5, 1)])) for at in (6, 9)]
    assert kinds == ["glance", "visit"]


def test_watching_without_a_break_delays_no_kill():
    looks = [(tenth / 10, e.PictureAsked("glance")) for tenth in range(1, 80)]
    stop = [*READY, (1, e.StopAsked())]
    alone, watched = (Story([*stop, *more], 8, shutdown_timeout=3) for more in ([], looks))
    assert watched.killed(0)[0] <= alone.killed(0)[0] + 0.05
