"""One run of one node's ranks: launches them, feeds the policy, and does what it orders."""

import errno
import os
import select
import signal
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import ExitStack, suppress

from .._policy import state as s
from .._policy import step as policy
from .._policy.outcome import Cause, Outcome, RankEnd
from .._protocol import messages as m
from .._protocol.settings import Settings
from .._protocol.step_counter import PENDING, Board
from .._report import deaths
from .._report.console import Console
from .._system import signals
from .._system.errors import LaunchError
from .._system.guardian import Guardian, Relay
from .._system.process import Process
from .._system.sweep import sweep
from .._system.titles import command_line
from . import inspection
from .gpu import GpuCheck
from .rank_process import Exit, Seat, Started

_POLL = 0.02  # where there are no pidfds
_STATUS_WAIT = 2.0
_SPARE_FDS = 12


class Hooks:
    """What the entry points do differently. The defaults suit a job on one node."""

    def on_stop(self, stop: s.Stop) -> None:
        pass

    def on_action(self, stop: s.Stop | None, action: s.Action, pid: int) -> None:
        pass

    def on_tick(self, state: s.State) -> None:
        pass

    def agree(self, highest_count: int) -> int | None:
        """The highest should_stop() count of all nodes, or None while that is not known."""
        return highest_count

    def spares(self, process: Process) -> bool:
        return False

    def on_end(self, outcome: Outcome) -> None:
        pass


class Job:
    def __init__(
        self,
        settings: Settings,
        nprocs: int,
        console: Console,
        hooks: Hooks,
        *,
        watchdogs: bool = True,
        started: float | None = None,
    ) -> None:
        self.console, self.hooks = console, hooks
        self.state = policy.initial(
            settings, nprocs, started or time.monotonic(), watchdogs=watchdogs
        )
        self.seats: list[Seat] = []
        self.changed = threading.Condition()
        self.outcome: Outcome | None = None
        self.error: BaseException | None = None
        self.highest_count: int | None = None  # of should_stop() calls, once a stop has begun
        self._watchdogs = watchdogs
        self._inbox: deque[s.Event] = deque()
        self._resources = ExitStack()
        self._wake_fd = -1
        self._wake_lock = threading.RLock()
        self._thread: threading.Thread | None = None
        self._poll = select.poll()
        self._readers: dict[int, Callable[[], object]] = {}
        self._unreaped: set[Seat] = set()  # to be polled, as no descriptor will tell of their end
        self._causes: list[Cause] = []
        self._times = {"started": time.time()}
        self._paused_at: float | None = None
        self.paused_for = 0.0
        self._oom_before = deaths.oom_kills()

    # For any thread, and for signal handlers.

    def post(self, event: s.Event) -> None:
        self._inbox.append(event)
        with self._wake_lock, suppress(OSError):
            os.write(self._wake_fd, b"x")

    def stops_on(self, signum: int) -> bool:
        in_debugger = signum == signal.SIGINT and policy.at_debugger(self.state)
        return signum in signals.STOPS and not in_debugger

    def add_cause(self, cause: Cause) -> None:
        self._causes.append(cause)

    def wait(self, done: Callable[[], object] = bool, timeout: float | None = None) -> None:
        """Wait until the job is over, or `done`."""
        deadline = time.monotonic() + (float("inf") if timeout is None else timeout)
        with self.changed:
            while not (self.outcome or done()) and (left := deadline - time.monotonic()) > 0:
                self.changed.wait(min(left, 0.5))  # a signal taken by another thread wakes nobody
        if self.outcome and self._thread:
            self._thread.join()

    # Launch

    def launch(
        self,
        specs: Callable[[m.Spec], m.Spec],
        start: Callable[[Seat], Started],
        relayed: tuple[int, ...] | None,
    ) -> None:
        """Start the ranks and the loop. A failure stops those that had started, and is kept."""
        try:
            self._prepare(relayed)
        except BaseException as error:
            self._resources.close()
            self._note_launch_error(error)
            self._publish(Outcome(tuple(self._causes), times=tuple(self._times.items())))
            return
        try:
            with ExitStack() as spare:  # the stop needs descriptors too
                for _ in range(_SPARE_FDS):
                    spare.callback(os.close, os.dup(self._wake_fd))
                for index in range(len(self.state.ranks)):
                    if any(map(_ends_launch, list(self._inbox))):
                        break
                    self._launch_one(specs(self._spec(index)), start)
            self._thread = signals.background("supervisor", self._run)
        except BaseException as error:
            self._note_launch_error(error)
            self.post(s.Halt("launch", signal.SIGTERM))
            self._run()

    def _prepare(self, relayed: tuple[int, ...] | None) -> None:
        keep = self._resources
        woken, self._wake_fd = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
        keep.callback(self._close_wake_pipe, woken)
        self._watch(woken, lambda: os.read(woken, 4096))
        self.board = Board.create(len(self.state.ranks))
        keep.callback(self.board.close)
        self.guardian = Guardian(watchdogs=self._watchdogs)
        keep.callback(self.guardian.dismiss)
        self._watch(self.guardian.fileno(), self._replace_guardian)
        self._gpus = GpuCheck(self.guardian.tree)
        self._owner, self._command = Process.of(os.getpid()), command_line()
        if relayed is not None:
            relay = Relay(self.guardian.marker)
            keep.callback(relay.dismiss)
            self._watch(relay.fileno(), lambda: self._read_relay(relay, relayed))

    def _close_wake_pipe(self, woken: int) -> None:
        with self._wake_lock:
            fd, self._wake_fd = self._wake_fd, -1
        os.close(fd)
        os.close(woken)

    def _spec(self, index: int) -> m.Spec:
        settings = self.state.settings
        times = settings.shutdown_timeout, settings.abort_after
        return m.Spec(index, index, self.guardian.marker, self._owner, self._command, *times, {})

    def _launch_one(self, spec: m.Spec, start: Callable[[Seat], Started]) -> None:
        seat = Seat(spec)
        self._resources.callback(seat.close)
        seat.launch(start)
        self.seats.append(seat)
        self._watch(seat.channel.fd, lambda: self._read(seat))
        if seat.pidfd is None:
            self._unreaped.add(seat)
        else:
            self._watch(seat.pidfd, lambda: self._on_gone(seat))

    def _note_launch_error(self, error: BaseException) -> None:
        advice = {
            errno.EMFILE: "Raise `ulimit -n`, or start fewer ranks.",
            errno.EAGAIN: "Raise `ulimit -u` or the container's limit on pids.",
        }
        number = errno.EAGAIN if "start new thread" in str(error) else getattr(error, "errno", None)
        if number:
            done = f"{len(self.seats)} of {len(self.state.ranks)} ranks"
            text = f"the launch failed after {done}: {error}. {advice.get(number, '')}"
            original, error = error, LaunchError(text.strip())
            error.__cause__ = original
        self.error = error
        self.add_cause(Cause("launch", self._times["started"], text=str(error)))

    # The loop

    def _run(self) -> None:
        try:
            self._gpus.start()
            for index in range(len(self.seats), len(self.state.ranks)):
                self._handle(s.Exited(index, None))
            self._turn(0)
            while not self.state.over:
                self._turn(policy.patience(self.state, self._now()))
        except BaseException as error:
            self.error = error
        finally:
            self._conclude()

    def _turn(self, patience: float | None) -> None:
        if self._unreaped or self._inbox:
            patience = 0 if self._inbox else _POLL
        for fd, _ in self._poll.poll(None if patience is None else min(1000 * patience, 2**30)):
            if reader := self._readers.get(fd):
                reader()
        for seat in list(self._unreaped):
            self._reap(seat)
        while self._inbox:
            self._handle(self._inbox.popleft())
        self._handle(s.Tick())
        self._decide_last_step()
        self.hooks.on_tick(self.state)

    def _now(self) -> float:
        """The policy's time, which stands still while the job is paused by Ctrl-Z."""
        return (self._paused_at or time.monotonic()) - self.paused_for

    def _watch(self, fd: int, reader: Callable[[], object]) -> None:
        self._readers[fd] = reader
        self._poll.register(fd, select.POLLIN)

    def _unwatch(self, fd: int | None) -> None:
        if fd is not None and fd in self._readers:
            del self._readers[fd]
            self._poll.unregister(fd)

    def _replace_guardian(self) -> None:
        self._unwatch(self.guardian.fileno())
        with suppress(OSError):
            self.guardian.replace()
            self._watch(self.guardian.fileno(), self._replace_guardian)

    def _read_relay(self, relay: Relay, relayed: tuple[int, ...]) -> None:
        for signum, at in relay.read():
            if signum == signal.SIGSTOP:
                self._paused_at = at
            elif signum == signal.SIGCONT and self._paused_at is not None:
                self.paused_for, self._paused_at = self.paused_for + at - self._paused_at, None
            elif signum in relayed:
                self._inbox.append(s.Signalled(signum, "relay"))
        if relay.ended:
            self._unwatch(relay.fileno())

    def _read(self, seat: Seat) -> None:
        for message in seat.channel.receive():
            self._on_message(seat, message)
        if seat.channel.ended:
            self._unwatch(seat.channel.fd)

    def _on_message(self, seat: Seat, message: object) -> None:
        seat.note(message, self.state.stop is not None)
        self._inbox.append(s.Said(seat.spec.local_rank, message))
        if isinstance(message, m.Ended):
            self._gpus.sample_soon()

    def _on_gone(self, seat: Seat) -> None:
        self._unwatch(seat.pidfd)
        seat.gone_at = time.monotonic()
        self._unreaped.add(seat)

    def _reap(self, seat: Seat) -> None:
        assert seat.process is not None
        exit, now = seat.poll(), time.monotonic()
        if seat.gone_at is None and (exit or not seat.process.stat()):
            seat.gone_at = now
        if seat.gone_at is None or (exit is None and now < seat.gone_at + _STATUS_WAIT):
            return
        self._unreaped.discard(seat)
        self.guardian.tree.adopt_session(seat.process.pid)
        self._read(seat)
        self._unwatch(seat.channel.fd)
        # With SIGCHLD ignored there is no exit status, and the rank's own word must do.
        seat.note_exit(exit := exit or Exit(0 if seat.ended else 255))
        if exit.code < 0 and self.state.ranks[seat.spec.local_rank].killed_at is None:
            seat.notes += deaths.explain(-exit.code, exit.peak_memory, self._oom_before)
        seat.close()
        self._inbox.append(s.Exited(seat.spec.local_rank, exit.code))

    def _handle(self, event: s.Event) -> None:
        self.state, actions = policy.step(self.state, event, self._now())
        for action in actions:
            self._act(action)
        if isinstance(event, s.Exited):
            with self.changed:
                self.changed.notify_all()

    def _act(self, action: s.Action) -> None:
        match action:
            case s.Begin(stop):
                self._begin(stop)
            case s.Show(heading):
                picture = inspection.inspect(self._live_seats(), self._read)
                self.console.say(f"{heading}\n{picture}")
            case s.Notice(ranks):
                self.console.say(inspection.notice(self.state, [self.seats[i] for i in ranks]))
            case s.Tell(index, message):
                self._tell(self.seats[index], message)
            case s.Send(index, signum):
                if signum in signals.STOPS and self.state.stop:
                    self.seats[index].note_signal()
                    self._times.setdefault("signalled", time.time())
                # A stopped rank could neither take the signal nor be told anything.
                self._signal(action, index, signum, signal.SIGCONT)
            case s.Kill(index):
                self._times.setdefault("killed", time.time())
                self._signal(action, index, signal.SIGKILL)

    def _live_seats(self) -> list[Seat]:
        return [seat for seat in self.seats if seat.exit is None]

    def _tell(self, seat: Seat, message: object) -> None:
        seat.channel.send(message, wait=False)
        if isinstance(message, m.Abort):
            self._times.setdefault("aborted", time.time())
            if not self.state.stop and self.state.ranks[seat.spec.local_rank].progress.busy:
                self.console.say(f"rank {seat.spec.rank} ended with an unfinished NCCL collective")

    def _signal(self, action: s.Action, index: int, *signums: int) -> None:
        process = self.seats[index].process
        assert process is not None
        self.hooks.on_action(self.state.stop, action, process.pid)
        process.send(*signums)

    def _begin(self, stop: s.Stop) -> None:
        now = self._times["stop_began"] = time.time()
        if stop.reason in ("signal", "timeout", "caller"):
            rank = None if stop.rank is None else self.seats[stop.rank].spec.rank
            self.add_cause(
                Cause(stop.reason, now, stop.signum if stop.reason == "signal" else None, rank)
            )
        self.board.publish(PENDING)
        self._gpus.sample_soon(seat.process.pid for seat in self._live_seats() if seat.process)
        for seat in self._live_seats():
            seat.channel.send(m.Watch(), wait=False)
        self.hooks.on_stop(stop)

    def _decide_last_step(self) -> None:
        if self.board.stop_at != PENDING:
            return
        if self.highest_count is None:  # only once: later calls are waiting for this decision
            self.highest_count = self.board.highest_count()
        if self.highest_count is not None:
            highest = self.hooks.agree(self.highest_count)
            self.board.publish(PENDING if highest is None else highest + 1)

    def _conclude(self) -> None:
        """Sweep, check and publish the outcome. This runs whatever went wrong before."""
        outcome = Outcome()
        try:
            with self._resources:
                self._times["ranks_gone"] = time.time()
                self.hooks.agree(self.highest_count or self.board.highest_count() or 0)
                swept = sweep(self.guardian.tree, self.hooks.spares, self._is_impatient)
                self._times["swept"] = time.time()
                gpus = self._gpus.finish(swept.survivors)
                self._times["checked"] = time.time()
                self._is_impatient()
                outcome = Outcome(
                    tuple(self._causes), self._ends(), tuple(self._times.items()), *swept, gpus
                )
        except BaseException as error:
            self.error = self.error or error
        self._publish(outcome)

    def _publish(self, outcome: Outcome) -> None:
        try:
            self.hooks.on_end(outcome)
        finally:
            # These make reference cycles, which would keep the caller's arguments alive.
            self.hooks, self._readers = Hooks(), {}
            with self.changed:
                self.outcome = outcome
                self.changed.notify_all()

    def _is_impatient(self) -> bool:
        for event in [self._inbox.popleft() for _ in range(len(self._inbox))]:
            if isinstance(event, s.Signalled):
                self._handle(event)
        return self.state.impatient

    def _ends(self) -> tuple[RankEnd, ...]:
        stop, ranks = self.state.stop, self.state.ranks
        ends = [seat.judge(ranks[i], stop) for i, seat in enumerate(self.seats)]
        first = ends[0].rank if ends else 0
        never = range(len(ends), len(ranks))
        return (*ends, *(RankEnd(first + index, None, "not_started", None) for index in never))


def _ends_launch(event: s.Event) -> bool:
    return isinstance(event, s.Halt) or (
        isinstance(event, s.Signalled) and event.signum in signals.STOPS
    )
