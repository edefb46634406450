"""The processes and descriptors of one attempt on this node, and the actions that touch them."""

import os
import signal
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, suppress

from .._policy import actions as a
from .._policy import events as e
from .._policy.state import CpuUse, Rules
from .._protocol import messages as m
from .._protocol.paces import Pace
from .._protocol.step_counter import PENDING, StepCounter
from .._report import deaths
from .._system.guardian import Guardian, Label
from .._system.pristine import time
from .._system.process import Process, stat_fields
from .._system.relay import Relay
from .._system.scratch import remove_scratch
from .._system.signals import NUDGE
from .._system.sweep import is_worker
from .._system.titles import command_line
from .gpu import GpuCheck
from .inspection import LoaderDumps
from .loop import Loop
from .rank_process import RankProcess, Started, Surroundings
from .survey import Surveyor


class Attempt:
    def __init__(
        self, rules: Rules, loop: Loop, relayed: Collection[int] | None, label: Label
    ) -> None:
        """`relayed`: the terminal's signals to report. None: no relay, not even for Ctrl-Z."""
        self._settings, self._loop = rules.settings, loop
        self._owner, self._command = Process.of(os.getpid()), command_line()
        self.ranks: list[RankProcess] = []
        self._loader_dumps: dict[int, LoaderDumps] = {}
        oom_kills = deaths.oom_kills()
        with ExitStack() as opened, ExitStack() as tied:
            self._counter = StepCounter.create(rules.nprocs)
            opened.callback(self._counter.close)
            tether = os.pipe()
            opened.callback(os.close, tether[0])
            tied.callback(os.close, tether[1])
            self.guardian = Guardian(watchdogs=rules.watchdogs, label=label)
            try:
                if relayed is not None:
                    self._start_relay(relayed, opened)
            except BaseException:
                self.guardian.sweep_and_dismiss()
                raise
            self._opened, self._tether = opened.pop_all(), tied.pop_all()
        self._around = Surroundings(loop, self.guardian.tree, self._counter.fd, tether, oom_kills)
        self.gpus = GpuCheck(self.guardian.tree)
        self._surveyor = Surveyor(self.guardian.tree)
        self._opened.callback(remove_scratch, self.guardian.marker)

    def _start_relay(self, relayed: Collection[int], opened: ExitStack) -> None:
        def read() -> Iterator[e.Event]:
            if not (signums := relay.read()):
                loop.unwatch(relay.fileno())
            yield from (e.Signalled(signum, "relay") for signum in signums if signum in relayed)

        loop = self._loop
        # An embedded Python has no interpreter to run it. The guardian's warning says so.
        with suppress(FileNotFoundError, PermissionError):
            relay = Relay(self.guardian.marker)
            opened.callback(relay.dismiss)
            loop.watch(relay.fileno(), read)
            opened.callback(loop.unwatch, relay.fileno())

    def launch(self, start: Callable[[m.Spec, RankProcess], Started]) -> e.Launched:
        index = len(self.ranks)
        times = self._settings.shutdown_timeout, self._settings.abort_after
        spec = m.Spec(index, index, self.guardian.marker, self._owner, self._command, *times, {})
        spec = spec._replace(hang_timeout=self._settings.hang_timeout)
        rank = RankProcess(index, self._around)
        self._opened.callback(rank.close)
        rank.launch(lambda: start(spec, rank))
        self.ranks.append(rank)
        return e.Launched(rank.process.pid)

    def paces(self) -> list[Pace]:
        return [Pace.read(self._counter.fd, index) for index in range(len(self.ranks))]

    def carry_out(self, action: a.Action) -> None:
        match action:
            case a.Begin():
                self._counter.publish(PENDING)
                live = (
                    rank for rank in self.ranks if not rank.channel.ended or rank.process.stat()
                )
                self.gpus.sample_soon(rank.process.pid for rank in live)
            case a.Send(index, signum):  # a stopped rank could not take it, nor be told anything
                self.ranks[index].process.send(signum, signal.SIGCONT)
            case a.Survey(index, awaits):
                named = awaits.pids if awaits else ()
                members = self._surveyor.session_of(self.ranks[index].process, named)
                self._loop.post(e.Surveyed(index, members, awaits))
            case a.PassDown(relative, signum):
                Process(relative.pid, relative.born).send(signum, signal.SIGCONT)
            case a.Tell(index, message):
                self.ranks[index].channel.send(message, wait=False)
            case a.SetMark(mark):
                mark.write(self._counter.fd)
            case a.Nudge(index) if self.ranks[index].process.catches(NUDGE):
                self.ranks[index].process.send(NUDGE)
            case a.Kill(index):
                self.ranks[index].process.send(signal.SIGKILL)
            case a.KillTheRest():
                for process in filter(is_worker, self.guardian.tree.members()):
                    process.send(signal.SIGKILL)
            case a.Dump() | a.DumpLoaders() | a.ReadDump() | a.Sample():
                self._inspect(action, self.ranks[action.rank])
            case a.CountSteps() if (steps := self._counter.highest_count()) is not None:
                self._loop.post(e.Counted(steps))
            case a.SetLastStep(call):
                self._counter.publish(call)

    def _inspect(self, action: a.Action, rank: RankProcess) -> None:
        match action:
            case a.Dump():
                rank.dump.ask(rank.process)
            case a.DumpLoaders(index):
                members = self._surveyor.session_of(rank.process, ())
                workers = (Process(*each[:2]) for each in members if each.role == "loader")
                self._loader_dumps[index] = LoaderDumps(workers)
            case a.ReadDump(index):
                self._loop.post(e.Dumped(index, rank.dump.answer()))
                if dumps := self._loader_dumps.pop(index, None):
                    self._loop.post(e.LoadersDumped(index, tuple(dumps.answers())))
            case a.Sample(index) if fields := stat_fields(rank.process.pid):
                seconds = sum(map(int, fields[11:13])) / os.sysconf("SC_CLK_TCK")
                self._loop.post(e.Sampled(index, CpuUse(seconds, fields[0] in b"Tt")))

    def clear(
        self,
        spare: Callable[[Process], bool],
        hurry: Callable[[], bool],
        note: Callable[[str], None],
    ) -> e.Cleared:
        """Sweep, check the GPUs and close everything. `note` is told of each step that is done."""
        with self._opened:
            self._tether.close()
            self._loop.unwatch(self.guardian.fileno())
            try:
                swept = self.guardian.sweep_and_dismiss(spare, hurry)
            except BaseException:
                self.gpus.finish(())
                raise
            note("swept")
            gpus = self.gpus.finish(swept.survivors)
            note("checked")
        return e.Cleared(time.time() - time.monotonic(), *swept, gpus)
