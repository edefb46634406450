"""One node's part of a job: feeds events to the policy, and has its actions carried out.

A front end calls place(), launch() and finish() for each attempt. Whatever fails here becomes an
event too, so that the job is stopped in the usual way and never ends as a success.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Protocol
from weakref import proxy

from .._policy import actions as a
from .._policy import events as e
from .._policy.outcome import Cause, Outcome
from .._policy.state import Rules, State
from .._policy.step import TICK, patience, step
from .._policy.stop.deadlines import must_hurry
from .._protocol import messages as m
from .._protocol.paces import Pace
from .._report import faults, notices
from .._report.console import Console
from .._report.milestones import Milestones
from .._system.descriptors import Spares
from .._system.guardian import Guardian
from .._system.pristine import time
from .._system.process import Process
from .._system.stopwatch import Stopwatch
from .attempt import Attempt
from .jobs_socket import JobsSocket
from .loop import Loop, Reader
from .rank_process import RankProcess, Started

_MOST_FAULTS = 100  # then the orderly stop is given up for the sweep


class FrontEnd(Protocol):
    """What the command line and start() do differently."""

    def start_rank(self, spec: m.Spec, rank: RankProcess) -> Started: ...

    def on_action(self, action: a.Action) -> None: ...

    def on_turn(self) -> None: ...

    def spares(self, process: Process) -> bool: ...


class Abandoned(Exception):
    """Raised in preparing() to leave it, when the job has been stopped meanwhile."""


class Job:
    def __init__(self, rules: Rules, loop: Loop, console: Console, front: FrontEnd) -> None:
        self.state = State(rules, time.monotonic())
        self.error: BaseException | None = None  # the first that the launch or the loop raised
        self.milestones = Milestones()
        self._loop, self._console, self._front = loop, console, front
        self._attempt: Attempt | None = None
        self._finish: a.Finish | None = None
        self._stopwatch, self._spares = Stopwatch(), Spares()
        self._faults = 0
        self._has_warned = False
        # A cycle would keep an error's frames alive.
        self.jobs_socket = JobsSocket(loop, proxy(self))

    def paces(self, world: int | None) -> list[Pace]:
        return self._attempt.paces(world) if self._attempt else []

    @contextmanager
    def preparing(self) -> Iterator[None]:
        """An error in here stops the attempt, and is kept. finish() must follow."""
        self.milestones = Milestones()
        try:
            yield
        except Abandoned:
            pass
        except BaseException as error:
            launched, nprocs = len(self.state.ranks), self.state.rules.nprocs
            error = faults.explain_launch(error, launched, nprocs)
            self.error = self.error or error
            self._loop.post(e.Halt("launch", str(error) or type(error).__name__))

    def place(self, placed: e.Placed) -> None:
        self.milestones = Milestones()
        self._handle(placed)

    def launch(self, relayed: Collection[int] | None, store: tuple[str, int] | None = None) -> None:
        """Start the ranks, with a turn after each, so that a signal or a failure cuts it short."""
        attempt = self._attempt = Attempt(
            self.state.rules, self._loop, relayed, self.jobs_socket.label, store
        )
        self.keep_guardian(attempt.guardian)
        self._console.is_shared = True
        self.turn(0)
        while self.state.launching:
            self._handle(attempt.launch(self._front.start_rank))
            self._stopwatch.lap(None)
            self.turn(0)

    def finish(self) -> a.Finish:
        """Supervise the attempt to its end. When this returns, its processes are gone."""
        if self._attempt:
            self._guarded(self._attempt.gpus.start)  # only now: a thread and a fork do not mix
        self._turn_while(lambda: self.state.phase in ("preparing", "running"))
        self.turn(0)  # other nodes may be waiting for our count of steps
        cleared = self._clear()
        self._handle(cleared)
        self._turn_while(lambda: self._finish is None)
        self._spares.release()
        finish, self._finish = self._finish, None
        if finish and finish.outcome.cause.kind != "success":
            return finish if self._faults < _MOST_FAULTS else finish._replace(again=None)
        if finish and not self.error:
            return finish
        # The policy itself may be what has failed, so this does not go through it.
        outcome = finish.outcome if finish else Outcome((), (), *cleared[1:])
        cause = Cause("internal", time.time(), text=faults.describe(self.error))
        return a.Finish(outcome._replace(causes=(cause,)), None)

    def keep_guardian(self, guardian: Guardian) -> None:
        """Replace it whenever it is gone. Its owner unwatches it before dismissing it."""

        def look() -> tuple[()]:
            if not guardian.is_there():
                self._loop.unwatch(guardian.fileno())
                if (warning := guardian.replace()) is None:
                    self.keep_guardian(guardian)
                elif not self._has_warned:
                    self._has_warned = True
                    self._console.say(f"warning: {warning}")
            return ()

        self._loop.watch(guardian.fileno(), look)

    def turn(self, longest: float | None = None) -> None:
        """Wait for events, at most so long, and act on them and on the time."""
        self._guarded(partial(self._turn, longest))

    def _turn(self, longest: float | None) -> None:
        ranks = self._attempt.ranks if self._attempt else []
        is_polling = self._faults or any(rank.needs_polling for rank in ranks)
        limits = longest, TICK if is_polling else patience(self.state, time.monotonic())
        seconds = min((limit for limit in limits if limit is not None), default=None)
        ready = self._loop.wait(seconds)
        self._spares.release()
        if frozen := self._stopwatch.lap(seconds):
            self._handle(e.Frozen(frozen))
        self._read(self._loop.posted)
        for fd, reader in ready:
            if not self._read(reader):
                self._loop.unwatch(fd)
        for rank in ranks:
            if rank.needs_polling:
                self._read(rank.poll)
        self._handle(e.Tick())
        self._front.on_turn()
        if self.state.phase == "running":
            self._spares.hold()

    def _turn_while(self, condition: Callable[[], bool]) -> None:
        self.turn(0)
        while condition() and self._faults < _MOST_FAULTS:
            self.turn()

    def _read(self, reader: Reader) -> bool:
        def handle_all(events: Iterable[e.Event]) -> None:
            for event in events:
                self._handle(event)

        return self._guarded(lambda: handle_all(reader()))

    def _handle(self, event: e.Event) -> None:
        def decide() -> None:
            self.state, actions = step(self.state, event, time.monotonic())
            for action in actions:
                self._guarded(partial(self._carry_out, action))
            own = event.event if isinstance(event, e.InWorld) else event
            if self._attempt and isinstance(own, e.Said) and isinstance(own.message, m.Ended):
                self._attempt.gpus.sample_soon()

        self._guarded(decide)

    def _carry_out(self, action: a.Action) -> None:
        own, state = action, self.state
        if isinstance(action, a.InWorld):
            own, state = action.action, self.state.worlds.get(action.world, state)
        if isinstance(own, a.Finish):
            self._finish = own
        if isinstance(own, a.Finish | a.Leave):
            self.jobs_socket.show(None, state)
        elif isinstance(own, a.Show) and own.occasion == "visit":
            self.jobs_socket.show(own, state)
            return
        if self._attempt:
            self._attempt.carry_out(action)
        self.milestones.note_action(own, state)
        notices.announce(own, state, self._console)
        self._front.on_action(action)

    def _guarded(self, work: Callable[[], object]) -> bool:
        try:
            work()
        except BaseException as error:
            self.error = self.error or error
            self._faults += 1
            self._loop.post(e.Halt("internal", faults.describe(error)))
            return False
        return True

    def _clear(self) -> e.Cleared:
        def hurry() -> bool:
            self.turn(0)
            return must_hurry(self.state, time.monotonic())

        cleared = e.Cleared(time.time() - time.monotonic())

        def clear(attempt: Attempt) -> None:
            nonlocal cleared
            self.milestones.note("ranks_gone")
            cleared = attempt.clear(self._front.spares, hurry, self.milestones.note)

        self._spares.release()
        if self._attempt:
            self._guarded(partial(clear, self._attempt))
        self._attempt = None
        self._stopwatch.lap(None)
        return cleared
