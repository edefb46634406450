"""The processes that have asked to be ranks, in the worlds that the policy has given them."""

import os
import posix  # `os.listdir` may be a test's mock
from collections.abc import Collection, Iterable
from contextlib import closing, suppress

from .._policy import actions as a
from .._policy import events as e
from .._protocol.channel import Channel
from .._protocol.messages import Knock, Seated, Spec
from .._protocol.settings import MAX_RANKS
from .._system import scratch
from .._system.process import Process, read
from .._system.sweep import describe
from .._system.tree import Tree
from .rank_process import RankProcess, Surroundings, knocked
from .ranks import Ranks

_THREADS_OF_GROUPS = {b"gloo_tcp_loop\n", b"pt_gloo_runloop\n", b"pt_nccl_watchdg\n"}


class Worlds:
    def __init__(self, surroundings: Surroundings, spec: Spec) -> None:
        self._around, self._spec = surroundings, spec
        self.ranks: dict[int, Ranks] = {}  # by world
        self._waiting: dict[int, tuple[RankProcess, Channel]] = {}  # for an answer, by pid
        self._seated: dict[int, RankProcess] = {}
        self._known: set[Process] = set()  # they have knocked

    @property
    def processes(self) -> list[RankProcess]:
        return [each for ranks in self.ranks.values() for each in ranks.processes.values()]

    def on_knock(self, process: Process, knock: Knock, channel: Channel) -> Iterable[e.Event]:
        self._known = {process, *(each for each in self._known if each.stat())}
        try:
            self._waiting[process.pid] = RankProcess(0, self._around, process), channel
        except OSError:  # out of descriptors: it runs unwatched
            channel.close()
            return [e.Unwatched(describe([process]))]
        return [knocked(process, knock)]

    def carry_out(self, action: a.Action, launched: Collection[int]) -> None:
        match action:
            case a.Admit():
                self._admit(action)
            case a.Refuse(pid) if pid in self._waiting:
                self._turn_away(pid)
            case a.Refuse(pid):
                self._seated[pid].channel.send(Seated(None), wait=False)
            case a.InWorld(number, a.Leave()):
                self._leave(number)
            case a.InWorld(number, inner) if number in self.ranks:
                self.ranks[number].carry_out(inner, launched)
            case a.ListUnwatched():
                self._around.loop.post(e.Unwatched(describe(self._unwatched())))

    def close(self) -> None:
        for pid in list(self._waiting):
            self._turn_away(pid)
        for number in list(self.ranks):
            self._leave(number)

    def _admit(self, admit: a.Admit) -> None:
        number, loop = admit.world, self._around.loop
        if number not in self.ranks:
            size, tree = min(admit.size, MAX_RANKS), self._around.tree
            self.ranks[number] = Ranks(size, tree, lambda each: loop.post(e.InWorld(number, each)))
        ranks = self.ranks[number]
        spec = self._spec._replace(
            local_rank=admit.local_rank,
            rank=admit.seat,
            is_whole=admit.is_whole,
            scratch_folder=scratch.part_of(self._spec.scratch_folder, number),
        )
        if waiting := self._waiting.pop(admit.pid, None):
            rank, channel = waiting
            with closing(channel):
                fds = rank.fds._replace(step_counter=ranks.counter.fd)
                rank.attach(lambda: channel.send(Seated(spec), wait=False, fds=fds))
        else:
            rank = self._seated[admit.pid]
            del self.ranks[rank.world or 0].processes[rank.index]
            rank.channel.send(Seated(spec), wait=False, fds=[ranks.counter.fd])
        rank.world, rank.index = number, admit.local_rank
        ranks.processes[admit.local_rank] = self._seated[admit.pid] = rank

    def _turn_away(self, pid: int) -> None:
        rank, channel = self._waiting.pop(pid)
        os.close(rank.fds.channel)
        rank.close()
        channel.close()

    def _leave(self, number: int) -> None:
        """A launcher may start the ranks again, and those must find what a killed save had kept."""
        ranks = self.ranks.pop(number)
        for rank in ranks.processes.values():
            rank.close()
        self._seated = {pid: each for pid, each in self._seated.items() if each.world != number}
        ranks.counter.close()
        scratch.remove(scratch.part_of(self._spec.scratch_folder, number))

    def _unwatched(self) -> list[Process]:
        """By our marker alone: the ranks of a job within this one report to their own."""
        pids = (int(name) for name in posix.listdir("/proc") if name.isdecimal())
        marked = Tree(self._spec.marker, 0).marked(pids)
        return [each for each in marked if each not in self._known and _has_a_group(each.pid)]


def _has_a_group(pid: int) -> bool:
    with suppress(OSError):
        threads = posix.listdir(f"/proc/{pid}/task")
        return any(read(pid, f"task/{each}/comm") in _THREADS_OF_GROUPS for each in threads)
    return False
