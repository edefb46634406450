"""The policy, for trainers that are not the process which we set up."""

from signal import SIGINT, SIGQUIT, SIGTERM, SIGUSR1

import pytest

from nccl_spawn._policy import actions as a
from nccl_spawn._policy import events as e
from nccl_spawn._policy.family import Relative
from nccl_spawn._protocol import messages as m

from story import Story, exits, says

RANK = 0  # its pid in a story


def relative(pid, parent, runs="python", role="program", catches=(), ignores=(), **facts):
    catches = frozenset([*catches, *[SIGINT] * (runs == "python")])
    facts = {"group": RANK, "command": "", "may_kill": False, **facts}
    return Relative(
        pid, 1, parent, runs=runs, role=role, catches=catches, ignores=frozenset(ignores), **facts
    )


def saver(pid, parent, **facts):
    return relative(pid, parent, catches=[SIGTERM], **facts)


SHELL, PYTHON = relative(RANK, -1, "shell"), saver(RANK, -1)
ORPHAN = saver(7, 1)
STOP = (0, e.Signalled(SIGTERM))
SHELL_DIES = [
    (0.15, e.Surveyed(0, (SHELL, saver(7, RANK)))),
    exits(0.2, 0, -SIGTERM),
    (0.3, e.Surveyed(0, (ORPHAN,))),
]


def behind_a_shell(*events):
    return Story(events, nprocs=1, watchdogs=False, passes_down=True)


def passed(story):
    return [each.to.pid for each in story.of_kind(a.PassDown)]


def test_the_sweep_waits_for_a_trainer_that_outlives_its_shell():
    story = behind_a_shell(STOP, *SHELL_DIES, (9, e.HeirGone(7)))
    assert (story.of_kind(a.Survey), passed(story)) == ([a.Survey(0)] * 2, [7])
    assert (story.swept_at, story.outcome.exit_status) == (9, 143)
    assert [heir.pid for each in story.of_kind(a.Notice) for heir in each.heirs] == [7]


def test_but_not_past_the_grace_or_a_second_ctrl_c():
    assert behind_a_shell(STOP, *SHELL_DIES).swept_at == 30
    twice = [(at, e.Signalled(SIGINT)) for at in (0, 5)]
    assert behind_a_shell(*twice, *SHELL_DIES).swept_at == 5


def test_a_shell_that_died_of_the_signal_first_still_has_it_passed_down():
    story = behind_a_shell(exits(1, 0, -SIGTERM), (3, e.Surveyed(0, (ORPHAN,))), (9, e.HeirGone(7)))
    assert (story.of_kind(a.PassDown), story.swept_at) == ([a.PassDown(ORPHAN, SIGTERM)], 9)


TRAP = relative(RANK, -1, "shell", catches=[SIGTERM])
IN_BACKGROUND = saver(1, RANK, ignores=[SIGQUIT])
FAMILIES = {
    "parents first": ([saver(2, 1), relative(1, RANK, "shell"), SHELL], [1, 2]),
    "no loader": ([SHELL, saver(1, RANK), saver(2, 1, role="loader"), saver(3, 2)], [1]),
    "no plain child": ([PYTHON, relative(1, RANK), relative(2, RANK, role="helper")], []),
    "a helper with a handler": ([PYTHON, saver(1, RANK, role="helper")], [1]),
    "through a shell": ([PYTHON, relative(1, RANK, "shell"), saver(2, 1)], [1, 2]),
    "not another group": ([PYTHON, saver(1, RANK, group=1)], []),
    "an idle trap": ([TRAP, IN_BACKGROUND], [1]),
    "a trap that forwards": ([TRAP._replace(may_kill=True), IN_BACKGROUND], []),
    "a trap behind its child": ([TRAP._replace(may_kill=True), saver(1, RANK)], [1]),
    "a program that forwards": ([TRAP._replace(runs="other"), saver(1, RANK)], []),
    "an orphan, but no helper": ([relative(1, 9), relative(2, 9, role="helper")], [1]),
}


@pytest.mark.parametrize(("members", "signalled"), FAMILIES.values(), ids=FAMILIES)
def test_who_below_a_rank_gets_the_signal(members, signalled):
    story = Story([STOP, (0.2, e.Surveyed(0, tuple(members)))], 1, nprocs=1, passes_down=True)
    assert passed(story) == signalled


def test_the_children_that_a_rank_awaits_get_it_once_and_no_others():
    members = PYTHON, relative(1, RANK), saver(2, RANK), saver(3, 2, role="loader")
    later, awaited = (*members, saver(4, RANK)), frozenset([1, 2, 3, 99])
    events = [STOP, (0.2, e.Surveyed(0, members)), says(0.3, 0, m.Awaits(awaited))]
    story = Story([*events, (0.4, e.Surveyed(0, later, awaited))], 1, nprocs=1, passes_down=True)
    assert (story.of_kind(a.Survey)[1:], passed(story)) == ([a.Survey(0, awaited)], [2, 1])


def test_a_good_end_passes_nothing_down():
    story = behind_a_shell(exits(1, 0))
    assert (story.of_kind(a.Survey), story.swept_at) == ([], 1)


@pytest.mark.parametrize(
    ("events", "killed_at"),
    [
        ([], 30),
        ([says(0.1, 0, m.Heard(SIGTERM))], 4),
        ([says(0, 0, m.Audible(False))], 4),
    ],
    ids=["native handler", "heard, but blocked", "cannot be heard"],
)
def test_a_signal_that_python_never_saw_went_to_a_native_handler(events, killed_at):
    story = Story([says(0, 0, m.Ready(1)), STOP, *events], nprocs=1)
    assert story.times(a.Kill(0)) == [pytest.approx(killed_at, abs=0.5)]  # stacks come first


def test_a_handler_that_has_run_keeps_the_grace_after_the_default_is_restored():
    handled = [m.Heard(SIGTERM), m.Taken(SIGTERM, False), m.Handlers(frozenset())]
    events = [says(0, 0, m.Ready(1)), says(0, 0, m.Handlers(frozenset([SIGTERM]))), STOP]
    story = Story([*events, *(says(0.2, 0, each) for each in handled)], nprocs=1)
    assert story.times(a.Tell(0, m.Abort())) == [27]


def test_a_signal_that_was_made_a_stop_is_sent_once_and_has_the_whole_grace():
    story = Story([(0, e.Signalled(SIGUSR1))], nprocs=1, extra_stops=frozenset([SIGUSR1]))
    assert story.of_kind(a.Send) == [a.Send(0, SIGUSR1)]
    assert (story.times(a.Kill(0)), story.outcome.exit_status) == ([30], 128 + SIGUSR1)
