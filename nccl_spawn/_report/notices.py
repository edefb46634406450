"""What is said while a job runs or stops."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from .._policy import other_nodes
from .._policy.actions import Action, Notice, SayStraggler, SayUnwatched, Show
from .._policy.state import State
from .._policy.stop import deadlines
from .._policy.worlds import following
from .._system import terminal
from .._system.sweep import Leftover
from . import causes, hang_text, picture, wording
from .console import Console

_NAMED = 4
_OF_THE_WHOLE_JOB = ("deadlock", "hang", "standstill", "timeout")
_ADVICE = (
    "\nThe job is left as it is. Ctrl-C stops it; "
    "--hang-timeout or NCCL_SPAWN_HANG_TIMEOUT would have."
)


def announce(action: Action, state: State, console: Console) -> None:
    is_of_all = isinstance(action, Show) and action.occasion in _OF_THE_WHOLE_JOB
    is_of_all |= isinstance(action, SayStraggler)
    with console.muted(is_of_all and other_nodes.is_spoken_for(state)):
        _announce(action, state, console)


def _announce(action: Action, state: State, console: Console) -> None:
    match action:
        case Show("stall", views, hang):
            for wait in {wait.where: wait for wait in hang.waits}.values():
                console.say(hang_text.stall(wait, views))
        case Show("kill") if state.rules.wraps:
            console.say("the command has not ended and will be killed")
        case Show() if state.rules.wraps:
            head = heading(action, state) + "; " if action.occasion == "timeout" else ""
            console.say(f"{head}no process of the command has a group now, so there are no stacks")
        case SayStraggler(straggler):
            console.say(hang_text.straggler(straggler, with_host=bool(state.others)))
        case SayUnwatched(processes):
            console.say(_unwatched(processes))
        case Show(occasion):  # it reads source files, whose disk may be what hangs
            alarm = occasion == "deadlock"
            advice = _ADVICE * (alarm and not state.rules.settings.hang_timeout)
            console.say_later(lambda: in_full(action, state) + advice, alarm)
        case Notice():
            console.say(_waiting_for(action, state))


def in_full(show: Show, state: State) -> str:
    if show.occasion == "standstill":
        return _standstill(show)
    return f"{heading(show, state)}\n{picture.draw(show.views, show.hang)}"


def heading(show: Show, state: State) -> str:
    settings = state.rules.settings
    verdict = f"deadlock: {hang_text.summary(show.hang)}" if show.hang.is_deadlock else ""
    if show.occasion == "timeout":
        passed = f"the timeout of {settings.timeout:g} s has passed"
        return f"{passed}, in a {verdict}" if verdict else passed
    if show.occasion == "kill":
        return "some ranks have not ended and will be killed"
    if show.occasion == "hang" and not verdict:
        return f"no operation has begun or ended for {settings.hang_timeout:g} s"
    if verdict or state.stop:
        return verdict or "the ranks are being stopped"
    live = [each for each in show.views if not each.standing.gone]
    held = sum(len(wait.ranks) for wait in show.hang.waits if wait.blocked)
    return "every rank waits for another" if live and held >= len(live) else "the ranks are running"


def _standstill(show: Show) -> str:
    views = [each._replace(activity="") if each.stack else each for each in show.views]
    return (
        "standstill: for 10 s no operation has begun or ended, and no process has worked\n"
        f"{picture.draw(views, show.hang, in_depth=True)}\n"
        f"This is no proof of a deadlock: {causes.doubts(show.views)}. The job is left as it is."
    )


def preload_advice(preloaded: Sequence[str], imports: Mapping[str, float]) -> str:
    names = wording.printable(",".join([*preloaded, *imports]), 1000)
    seconds = sum(imports.values())
    return f"each restart spends {seconds:.1f} s on imports that --preload {names} would make once"


def _unwatched(processes: tuple[Leftover, ...]) -> str:
    first = processes[0]
    return (
        f"pid {first.pid} ({wording.printable(first.command, 80)}) and its peers are "
        "not watched, only contained: install this release of nccl_spawn in their Python"
    )


def _waiting_for(notice: Notice, state: State) -> str:
    how = ""
    if terminal.has_terminal():
        how = " A second Ctrl-C" if state.interrupt else " Ctrl-C twice"
        how += " leaves at once." if notice.nodes else " kills at once."
    if notice.nodes:
        who = wording.numbered("node", notice.nodes)
        return f"this node's ranks are gone; waiting for {who}.{how}"
    places = defaultdict(list)
    for rank, place in notice.places.items():
        places[f" at {wording.printable(place)}" if place else ""].append(rank)
    awaited = [wording.ranks(ranks) + place for place, ranks in places.items()]
    if awaited and state.rules.wraps:
        awaited = ["the command"]
    for each in notice.processes[:_NAMED]:
        awaited.append(f"pid {each.pid} ({wording.printable(each.command, 80)})")
    if more := notice.processes[_NAMED:]:
        awaited.append(f"and {len(more)} more")
    ended = "the ranks have ended; " * bool(notice.processes)
    is_open = following.is_open_ended(state) and state.rules.is_world
    limit = "" if is_open else f" up to {round(deadlines.grace(state), 2):g} s"
    return f"{ended}waiting{limit} for {', '.join(awaited)}.{how}"
