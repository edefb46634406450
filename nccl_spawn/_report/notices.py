"""What is said while a job runs or stops."""

from collections import defaultdict

from .._policy.actions import Action, Notice, Show
from .._policy.state import Occasion, State
from . import stacks, wording
from .console import Console

_NAMED = 4


def announce(action: Action, state: State, console: Console) -> None:
    match action:
        case Show(occasion, seen, silent):  # it reads source files, whose disk may be what hangs
            console.say_later(
                lambda: f"{_heading(occasion, state)}\n{stacks.picture(seen, silent)}"
            )
        case Notice():
            console.say(_waiting_for(action, state))


def _heading(occasion: Occasion, state: State) -> str:
    if occasion == "timeout":
        return f"the timeout of {state.rules.settings.timeout:g} s has passed"
    if occasion == "kill":
        return "some ranks have not ended and will be killed"
    return "the ranks are running"


def _waiting_for(notice: Notice, state: State) -> str:
    assert state.stop is not None
    if notice.nodes:
        who = wording.numbered("node", notice.nodes)
        return f"this node's ranks are gone; waiting for {who}. A second Ctrl-C leaves at once."
    places = defaultdict(list)
    for rank, place in notice.places.items():
        places[f" at {wording.printable(place)}" if place else ""].append(rank)
    awaited = [wording.ranks(ranks) + place for place, ranks in places.items()]
    for heir in notice.heirs[:_NAMED]:
        awaited.append(f"pid {heir.pid} ({wording.printable(heir.command, 80)})")
    who = ", ".join(awaited)
    how = "A second Ctrl-C kills" if state.interrupt else "Ctrl-C twice kills"
    return f"waiting up to {state.stop.grace:g} s for {who}. {how} at once."
