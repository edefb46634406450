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


def awaiting(members, which="each", reaction="raises", signum=SIGTERM, later=(), **rules):
    awaits, members = m.Awaits(frozenset([1, 99]), which, reaction), (PYTHON, *members)
    events = [(0, e.Signalled(signum)), says(0.3, 0, awaits), (0.4, e.Surveyed(0, members, awaits))]
    events += [says(0, 0, m.Raised()), *later]
    if rules.setdefault("passes_down", True):
        events.append((0.2, e.Surveyed(0, members)))
    story = Story(events, nprocs=1, **rules)
    assert a.Survey(0, awaits) in story.of_kind(a.Survey)
    return story


def wrapper(*args, **options):
    story = awaiting(*args, **options)
    return passed(story), story.times(a.Tell(0, m.Proceed()))


def test_an_awaited_child_and_its_like_get_the_signal_as_under_torchrun():
    others = [relative(3, RANK, "other"), relative(4, RANK, role="helper")]
    members = [relative(1, RANK), relative(2, RANK), *others]
    assert wrapper(members) == ([1, 2], [0.4])
    assert wrapper(members, "one") == ([1], [0.4])
    assert wrapper(members, "one", "unwinds") == ([1], [])
    assert wrapper([saver(1, RANK, role="loader")]) == ([], [0.4])


def test_under_start_it_needs_a_handler_unless_torch_would_have_ended_it():
    plain = [relative(1, RANK, role="helper")]
    assert wrapper(plain, passes_down=False) == ([], [0.4])
    assert wrapper(plain, "spawn", passes_down=False) == ([1], [0.4])
    assert wrapper([saver(1, RANK), saver(2, RANK)], passes_down=False)[0] == [1]


def test_the_wrappers_exception_waits_for_the_save_but_not_for_ever():
    trainer, gone = [saver(1, RANK)], [(9, e.HeirGone(1))]
    assert wrapper(trainer, later=gone) == ([1], [9])
    assert wrapper(trainer) == ([1], [27])
    assert wrapper(trainer, "one", signum=SIGINT, later=gone) == ([1], [0.4])


@pytest.mark.parametrize(("reaction", "at"), [("handles", 0.4), ("cooperates", 15)])
def test_a_rank_that_works_on_is_freed_from_the_one_child_that_it_awaits(reaction, at):
    members = [relative(1, RANK), relative(2, RANK)]
    assert wrapper(members, "each", reaction) == ([1], [])
    assert awaiting(members, "each", reaction).times(a.PassDown(members[0], SIGTERM)) == [at]
    assert wrapper([saver(1, RANK)], "each", reaction, passes_down=False) == ([], [])


def test_what_a_trainer_starts_for_its_save_is_not_signalled_at_the_ranks_end():
    uploading = (1, e.Surveyed(0, (ORPHAN, saver(8, 7), saver(9, 8))))
    assert passed(behind_a_shell(STOP, *SHELL_DIES[:2], uploading)) == [7]


def test_a_shell_that_only_seemed_to_forward_costs_half_the_grace():
    story = behind_a_shell(
        STOP, (0.2, e.Surveyed(0, (TRAP._replace(may_kill=True), IN_BACKGROUND)))
    )
    assert story.times(a.PassDown(IN_BACKGROUND, SIGTERM)) == [15]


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
    assert list(story.told(0, m.Cut)) == [27]


def test_a_signal_that_was_made_a_stop_is_sent_once_and_has_the_whole_grace():
    story = Story([(0, e.Signalled(SIGUSR1))], nprocs=1, extra_stops=frozenset([SIGUSR1]))
    assert story.of_kind(a.Send) == [a.Send(0, SIGUSR1)]
    assert (story.times(a.Kill(0)), story.outcome.exit_status) == ([30], 128 + SIGUSR1)
