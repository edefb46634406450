"""The processes and descriptors of one attempt on this node, and the actions that touch them."""

import os
import signal
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, suppress

from .._policy import actions as a
from .._policy import events as e
from .._policy.state import CpuUse, Rules
from .._protocol import messages as m
from .._protocol.paces import Pace
from .._protocol.step_counter import PENDING, StepCounter
from .._report import deaths
from .._system import helper_group
from .._system.guardian import Guardian, Label
from .._system.pristine import time
from .._system.process import Process, stat_fields
from .._system.relay import Relay
from .._system.scratch import remove_scratch, scratch_folder
from .._system.signals import NUDGE
from .._system.sweep import Members, describe, is_worker, send_to_all, wait_until_gone
from .._system.titles import command_line
from .gpu import GpuCheck
from .inspection import LoaderDumps
from .loop import Loop
from .rank_process import RankProcess, Started, Surroundings


def _send_to_group(group: int, signums: Iterable[int]) -> bool:
    with suppress(ProcessLookupError, PermissionError):
        for signum in signums:
            os.killpg(group, signum)
        return True
    return False


def _helpers(members: Members) -> list[Process]:
    leaders = (each for each, now in members.items() if now.group == each.pid)
    return [each for each in leaders if helper_group.is_helper(each.pid)]


class Attempt:
    def __init__(
        self, rules: Rules, loop: Loop, relayed: Collection[int] | None, label: Label
    ) -> None:
        """`relayed`: the terminal's signals to report. None: no relay, not even for Ctrl-Z."""
        self._rules, self._settings, self._loop = rules, rules.settings, loop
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
        spec = spec._replace(
            hang_timeout=self._settings.hang_timeout,
            extra_stops=self._rules.extra_stops,
            signals_groups=self._rules.signals_groups,
            scratch_folder=scratch_folder(self.guardian.marker),
        )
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
            case a.Send(index, signum, to):  # one that is paused could not take it
                self._send(self.ranks[index].process, to, signum, signal.SIGCONT)
            case a.OfferCtrlC():
                self._nudge_helpers()
            case a.ListRemaining():
                self._loop.post(e.Remaining(describe(wait_until_gone(self._at_work, 0))))
            case a.Tell(index, message):
                self.ranks[index].channel.send(message, wait=False)
            case a.SetMark(mark):
                mark.write(self._counter.fd)
            case a.Nudge(index) if self.ranks[index].process.catches(NUDGE):
                self.ranks[index].process.send(NUDGE)
            case a.Kill(index, with_group):
                to = "group" if with_group else "rank"
                self._send(self.ranks[index].process, to, signal.SIGKILL)
            case a.KillTheRest():
                send_to_all(filter(is_worker, self.guardian.tree.members()), signal.SIGKILL)
            case a.Dump() | a.DumpLoaders() | a.ReadDump() | a.Sample():
                self._inspect(action, self.ranks[action.rank])
            case a.CountSteps() if (steps := self._counter.highest_count()) is not None:
                self._loop.post(e.Counted(steps))
            case a.SetLastStep(call):
                self._counter.publish(call)

    def _send(self, leader: Process, to: str, *signums: int) -> None:
        now = leader.stat()
        # A rank of start() leads a group only once it has run a line of ours.
        if to == "rank" or (to == "group" and now and now.group != leader.pid):
            leader.send(*signums)
        elif to == "group" and now:
            _send_to_group(leader.pid, signums)
        elif _send_to_group(leader.pid, [0]):  # a dead rank's id is ours only by its members
            members, is_for_all = self.guardian.tree.members().items(), to != "handlers in group"
            rest = (each for each, now in members if now.group == leader.pid and each != leader)
            send_to_all((each for each in rest if is_for_all or each.catches(signums[0])), *signums)

    def _nudge_helpers(self) -> None:
        for each in _helpers(self.guardian.tree.members()):
            if each.catches(NUDGE):
                each.send(NUDGE)

    def _at_work(self) -> Members:
        members = self.guardian.tree.members()
        helpers = {each.pid for each in _helpers(members)}
        return {p: now for p, now in members.items() if now.group not in helpers and is_worker(p)}

    def _inspect(self, action: a.Action, rank: RankProcess) -> None:
        match action:
            case a.Dump():
                rank.dump.ask(rank.process)
            case a.DumpLoaders(index):
                members = self.guardian.tree.members().items()
                workers = (each for each, now in members if now.session == rank.process.pid)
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
