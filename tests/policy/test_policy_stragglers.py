"""The watch for slow ranks, as lists of events."""

import pytest

from nccl_spawn._policy import actions as a
from nccl_spawn._protocol import messages as m

from story import GLOO, Story, ready, says


def tally(window, waited, long_waits=()):
    places = {"train.py:3": 4, "data.py:41": 6 - waited}
    return m.Tally(window, 100, 10, waited, long_waits, places, frozenset([GLOO]), False)


def named(*windows):
    """Each window has what each rank has waited."""
    told = [
        says(10 * number + rank / 2, rank, tally(number, *each))
        for number, window in enumerate(windows, 1)
        for rank, each in enumerate(window)
    ]
    story = Story([*ready(*range(8)), *told], 10 * len(windows) + 9, nprocs=8)
    return [each.straggler for each in story.of_kind(a.SayStraggler)]


def test_the_others_lose_what_they_wait_more_than_it_does():
    [slow] = named(*[[(5.5,)] * 7 + [(1,)]] * 6)
    assert (slow.rank, slow.share, slow.where) == (7, 0.45, "data.py:41")


EVEN = [(5,)] * 8


@pytest.mark.parametrize(
    "windows",
    [
        [EVEN] * 6,
        [[(2.5,)] * 7 + [(1,)]] * 6,
        [[(0,)] * 8] * 2 + [[(6,)] * 8] * 4,
        [EVEN, [(1,), *[(9, (8,))] * 7], [(1,), *[(9, (8,))] * 7], EVEN],
    ],
    ids=["even", "under a fifth", "all begin to wait", "one evaluation amid slow collectives"],
)
def test_nobody_is_named(windows):
    assert named(*windows) == []
