"""The ranks of a job or of a world on this node, and the actions that touch them."""

import os
import signal
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress

from .._policy import actions as a
from .._policy import events as e
from .._policy.state import Doing, Use, Worker
from .._protocol.paces import Pace
from .._protocol.step_counter import PENDING, StepCounter
from .._system.process import Process, ancestors, read, stat_fields
from .._system.signals import NUDGE
from .._system.sweep import send_to_all
from .._system.tree import Tree
from .rank_process import RankProcess

_DOING: dict[bytes, Doing] = {
    b"R": "runs",
    b"D": "waits for the disk",
    b"T": "is stopped",
    b"t": "is stopped",
}


def _send_to_group(group: int, signums: Iterable[int]) -> bool:
    with suppress(ProcessLookupError, PermissionError):
        for signum in signums:
            os.killpg(group, signum)
        return True
    return False


def _use_of(pid: int) -> Use | None:
    if not (fields := stat_fields(pid)):
        return None
    seconds = sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")
    moved = sum(map(int, read(pid, "io").split()[1:4:2]))
    return Use(seconds, moved, _DOING.get(fields[0], "sleeps"))


class Ranks:
    def __init__(self, size: int, tree: Tree, post: Callable[[e.Event], None]) -> None:
        self._tree, self._post = tree, post
        self.counter = StepCounter.create(size)
        self.processes: dict[int, RankProcess] = {}  # by local rank, while it is in this world
        self._read_workers: Callable[[], dict[int, tuple[Worker, ...]]] = dict

    def paces(self) -> list[Pace]:
        return [Pace.read(self.counter.fd, index) for index in self.processes]

    def carry_out(self, action: a.Action, launched: Collection[int]) -> None:
        """`launched`: the pids that we have started, each of which leads a group."""
        match action:
            case a.SetMark(mark):
                mark.write(self.counter.fd)
            case a.CountSteps():
                self.counter.publish(PENDING)
                if (steps := self.counter.highest_count()) is not None:
                    self._post(e.Counted(steps))
            case a.SetLastStep(call):
                self.counter.publish(call)
            case a.Send() | a.Tell() | a.Nudge() | a.Kill() if action.rank in self.processes:
                self._reach(action, self.processes[action.rank], launched)
            case a.Dump() | a.ReadDump() | a.Sample() if action.rank in self.processes:
                self._inspect(action, self.processes[action.rank])
            case a.AskWorkers(ranks, by_signal):
                from .workers import AskedWorkers

                named = {i: each.process.pid for i, each in self.processes.items() if i in ranks}
                self._read_workers = AskedWorkers(named, self._tree.members(), by_signal).answers
            case a.ReadWorkers():
                answers, self._read_workers = self._read_workers, dict
                self._post(e.WorkersSeen(answers()))
            case a.Measure(pids, is_scan):
                everyone = {
                    *pids,
                    *(each.pid for each in (self._tree.members() if is_scan else ())),
                }
                uses = {pid: use for pid in everyone if (use := _use_of(pid))}
                self._post(
                    e.Measured(dict(zip(self.processes, self.paces(), strict=True)), uses, is_scan)
                )

    def _reach(self, action: a.Action, rank: RankProcess, launched: Collection[int]) -> None:
        process = rank.process
        match action:
            case a.Send(_, signum, "rank, if cut off"):
                line = (each.stat() for each in (process, *ancestors(process)))
                if not any(now and now.group in launched for now in line):
                    process.send(signum, signal.SIGCONT)
            case a.Send(_, signum, to, but):  # one that is paused could not take it
                self._send(process, to, but, signum, signal.SIGCONT)
            case a.Tell(_, message):
                rank.channel.send(message, wait=False)
            case a.Nudge() if process.catches(NUDGE):
                process.send(NUDGE)
            case a.Kill(_, with_group):
                self._send(process, "group" if with_group else "rank", (), signal.SIGKILL)

    def _send(self, leader: Process, to: str, but: Collection[int], *signums: int) -> None:
        now = leader.stat()
        # A rank of start() leads a group only once it has run a line of ours.
        if to == "rank" or (to == "group" and now and now.group != leader.pid):
            leader.send(*signums * (leader.pid not in but))
        elif to == "group" and now and not but:
            _send_to_group(leader.pid, signums)
        elif _send_to_group(leader.pid, [0]):  # a dead rank's id is ours only by its members
            left_out = {*but, *[leader.pid] * (to != "group")}
            members, is_for_all = self._tree.members().items(), to != "handlers in group"
            rest = (p for p, now in members if now.group == leader.pid and p.pid not in left_out)
            send_to_all((each for each in rest if is_for_all or each.catches(signums[0])), *signums)

    def _inspect(self, action: a.Action, rank: RankProcess) -> None:
        match action:
            case a.Dump():
                rank.dump.ask(rank.process)
            case a.ReadDump(index):
                self._post(e.Dumped(index, rank.dump.answer()))
            case a.Sample(index) if use := _use_of(rank.process.pid):
                self._post(e.Sampled(index, use))
