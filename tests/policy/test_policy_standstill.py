"""The watch for a standstill, as lists of events."""

import pytest

from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._policy.state import NodeView, Use
from nccl_spawn._protocol import messages as m
from nccl_spawn._protocol.paces import Pace

from story import Story, ready, says

WORKER = 77


class Measuring(Story):
    """`measure` gives, for a time, rank 0's pace and what each process has used."""

    def __init__(self, events, measure, **options):
        self.measure = measure
        super().__init__(events, **options)

    def _feed(self, event, now, steps):
        before = len(self.actions)
        super()._feed(event, now, steps)
        for _, action in self.actions[before:]:
            if isinstance(action, a.Measure):
                pace, uses = self.measure(now)
                seen = {
                    pid: use for pid, use in uses.items() if action.is_scan or pid in action.pids
                }
                self._feed(e.Measured({0: pace}, {1: Use(0), **seen}, action.is_scan), now, steps)

    @property
    def standstills(self):
        shows = ((at, each) for at, each in self.actions if isinstance(each, a.Show))
        return [at for at, each in shows if each.occasion == "standstill"]


@pytest.mark.parametrize("end", [20, 20.7, 21.4, 22.1])
@pytest.mark.parametrize(
    "until",
    [
        lambda t: (Pace(t), {}),
        lambda t: (Pace(), {0: Use(t / 2)}),
        lambda t: (Pace(), {WORKER: Use(t / 2)}),
        lambda t: (Pace(), {WORKER: Use(0, bytes=int(t * 10**6))}),
    ],
    ids=["operations", "a rank", "a worker", "a download"],
)
def test_it_is_told_once_between_10_and_15_s_after_the_last_of_these(until, end):
    story = Measuring(ready(0, 1), lambda now: until(min(now, end)), seconds=200)
    [at] = story.standstills
    assert end + 9.5 < at < end + 14
    assert not story.state.stop and not story.of_kind(a.Send | a.Dump | a.Nudge | a.Kill)
    assert [each.by_signal for each in story.of_kind(a.AskWorkers)] == [False] * 4


def test_a_process_that_works_is_found_once_and_not_looked_for_again():
    story = Measuring(ready(0, 1), lambda now: (Pace(), {WORKER: Use(now)}), seconds=100)
    assert sum(each.is_scan for each in story.of_kind(a.Measure)) == 2 and not story.standstills


def test_a_rank_that_only_spins_is_not_working():
    spins = Measuring(ready(0, 1), lambda now: (Pace(rests=True), {0: Use(now, doing="runs")}))
    assert spins.standstills


@pytest.mark.parametrize(
    "pid", [lambda now: 0, lambda now: WORKER + int(now)], ids=["a rank", "one child after another"]
)
def test_a_process_that_waits_for_a_core_is_working(pid):
    story = Measuring(ready(0, 1), lambda now: (Pace(), {pid(now): Use(0, doing="runs")}))
    assert not story.standstills


def test_a_job_with_no_group_is_not_even_measured():
    assert not Story([says(0, 0, m.Ready(1))]).of_kind(a.Measure)


def test_every_node_must_stand_still():
    events = [*ready(0, 1), (25, e.NodeSaid(1, NodeView(still=True)))]
    [at] = Measuring(events, lambda now: (Pace(), {}), nodes=2).standstills
    assert at > 25


def test_the_hang_timeout_counts_from_a_wait_for_the_first_group_and_not_at_a_prompt():
    waits = [says(0, 0, m.Ready(1)), says(5, 0, m.Pulse(5, 1, 2))]
    assert 13 <= Story(waits, hang_timeout=10).state.stop.at < 14
    prompt = [says(6, 0, m.Debugging(True)), says(25, 0, m.Debugging(False))]
    assert 35 <= Story([*waits, *prompt], hang_timeout=10).state.stop.at < 36
