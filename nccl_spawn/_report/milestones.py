"""When each step of an attempt was first taken, and its last picture, for the JSON report."""

from .._policy.actions import Action, Begin, Kill, Send, Show, Tell
from .._policy.state import State
from .._protocol.messages import Abort, Cut
from .._system.pristine import time

_STEPS = "started stop_began signalled aborted killed ranks_gone swept checked"


class Milestones:
    def __init__(self) -> None:
        self.times: dict[str, float | None] = dict.fromkeys(_STEPS.split())
        self.shown: tuple[Show, State] | None = None
        self.note("started")

    def note(self, step: str) -> None:
        self.times[step] = self.times[step] or time.time()

    def note_action(self, action: Action, state: State) -> None:
        match action:
            case Begin():
                self.note("stop_began")
            case Send(_, signum, "rank" | "group") if state.stop and signum == state.stop.signum:
                self.note("signalled")
            case Tell(_, Abort() | Cut()):
                self.note("aborted")
            case Show(occasion) if occasion not in ("asked", "stall") and not state.rules.wraps:
                # That of a kill follows the one that has the cause.
                self.shown = (occasion == "kill" and self.shown) or (action, state)
            case Kill():
                self.note("killed")
