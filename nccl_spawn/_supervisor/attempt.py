"""The processes and descriptors of one attempt on this node, and the actions that touch them."""

import os
import signal
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, suppress

from .._policy import actions as a
from .._policy import events as e
from .._policy.state import Rules
from .._protocol import messages as m
from .._protocol.channel import Channel
from .._protocol.door import VARIABLE, Address
from .._protocol.paces import Pace
from .._report import deaths
from .._system import helper_group
from .._system.assistant import Assistant
from .._system.guardian import Guardian, Label
from .._system.pristine import time
from .._system.process import Process
from .._system.scratch import remove_scratch, scratch_folder
from .._system.signals import NUDGE
from .._system.sweep import Members, describe, is_worker, send_to_all, wait_until_gone
from .._system.titles import command_line
from .._system.tree import Marker
from .door import Door
from .gpu import GpuCheck
from .loop import Loop
from .rank_process import RankProcess, Started, Surroundings
from .ranks import Ranks
from .store_host import StoreHost
from .worlds import Worlds


def _helpers(members: Members) -> list[Process]:
    leaders = (each for each, now in members.items() if now.group == each.pid)
    return [each for each in leaders if helper_group.is_helper(each.pid)]


def _common_spec(rules: Rules, marker: Marker) -> m.Spec:
    settings, owner = rules.settings, Process.of(os.getpid())
    return m.Spec(
        *(0, 0, marker, owner, command_line(), settings.shutdown_timeout, settings.abort_after, {}),
        hang_timeout=settings.hang_timeout,
        extra_stops=rules.extra_stops,
        signals_groups=rules.signals_groups,
        scratch_folder=scratch_folder(marker),
    )


class Attempt:
    def __init__(
        self,
        rules: Rules,
        loop: Loop,
        relayed: Collection[int] | None,
        label: Label,
        store: tuple[str, int] | None,
    ) -> None:
        """`relayed`: the terminal's signals to report. None: no relay, not even for Ctrl-Z.

        `store`: where to host one, if a client asks for that.
        """
        self._loop, self._store_port = loop, store[1] if store else 0
        self._store = StoreHost(loop, *store) if store else None
        oom_kills = deaths.oom_kills()
        with ExitStack() as opened, ExitStack() as tied:
            tether = os.pipe()
            opened.callback(os.close, tether[0])
            tied.callback(os.close, tether[1])
            self.guardian = Guardian(watchdogs=rules.watchdogs, label=label)
            try:
                self._launched = Ranks(rules.nprocs, self.guardian.tree, loop.post)
                opened.callback(self._launched.counter.close)
                self._door = Door(loop, self.guardian.tree, self._on_question)
                tied.callback(self._door.close)
                if relayed is not None:
                    self._start_relay(relayed, opened)
            except BaseException:
                self.guardian.sweep_and_dismiss()
                raise
            self._opened, self._tether = opened.pop_all(), tied.pop_all()
        counter = self._launched.counter.fd
        self._around = Surroundings(loop, self.guardian.tree, counter, tether, oom_kills)
        self._spec = _common_spec(rules, self.guardian.marker)
        self._worlds = Worlds(self._around, self._spec._replace(signals_groups=False))
        self.gpus = GpuCheck(self.guardian.tree)
        self._opened.callback(remove_scratch, self.guardian.marker)
        self._opened.callback(self._worlds.close)
        if self._store:
            self._opened.callback(self._store.close)

    @property
    def ranks(self) -> list[RankProcess]:
        return [*self._launched.processes.values(), *self._worlds.processes]

    def _start_relay(self, relayed: Collection[int], opened: ExitStack) -> None:
        def read() -> Iterator[e.Event]:
            if not (signums := relay.read()):
                loop.unwatch(relay.socket.fileno())
            yield from (e.Signalled(signum, "relay") for signum in signums if signum in relayed)

        loop = self._loop
        # An embedded Python has no interpreter to run it. The guardian's warning says so.
        with suppress(FileNotFoundError, PermissionError):
            relay = Assistant.relay(self.guardian.marker)
            opened.callback(relay.dismiss)
            loop.watch(relay.socket.fileno(), read)
            opened.callback(loop.unwatch, relay.socket.fileno())

    def _on_question(self, process: Process, asked: object, channel: Channel) -> Iterable[e.Event]:
        if isinstance(asked, m.Knock) and asked.child in self._launched.processes:
            return self._worlds.on_knock(process, asked, channel)
        if isinstance(asked, m.AsksForStore) and self._store:
            return self._store.on_question(process, asked.as_host, channel)
        channel.close()
        return ()

    def launch(self, start: Callable[[m.Spec, RankProcess], Started]) -> e.Launched:
        index = len(self._launched.processes)
        address = {VARIABLE: str(Address(self._door.name, index, self._store_port))}
        spec = self._spec._replace(local_rank=index, rank=index, environment=address)
        rank = RankProcess(index, self._around)
        self._opened.callback(rank.close)
        rank.launch(lambda: start(spec, rank))
        self._launched.processes[index] = rank
        return e.Launched(rank.process.pid)

    def paces(self, world: int | None) -> list[Pace]:
        ranks = self._launched if world is None else self._worlds.ranks.get(world)
        return ranks.paces() if ranks else []

    def carry_out(self, action: a.Action) -> None:
        launched = (
            [rank.process.pid for rank in self._launched.processes.values()]
            if self._worlds.ranks
            else []
        )
        self._launched.carry_out(action, launched)
        self._worlds.carry_out(action, launched)
        match action:
            case a.Begin():
                live = (
                    rank for rank in self.ranks if not rank.channel.ended or rank.process.stat()
                )
                self.gpus.sample_soon(rank.process.pid for rank in live)
            case a.OfferCtrlC():
                self._nudge_helpers()
            case a.ListRemaining():
                self._loop.post(e.Remaining(describe(wait_until_gone(self._at_work, 0))))
            case a.KillTheRest():
                send_to_all(filter(is_worker, self.guardian.tree.members()), signal.SIGKILL)

    def _nudge_helpers(self) -> None:
        for each in _helpers(self.guardian.tree.members()):
            if each.catches(NUDGE):
                each.send(NUDGE)

    def _at_work(self) -> Members:
        members = self.guardian.tree.members()
        helpers = {each.pid for each in _helpers(members)}
        return {p: now for p, now in members.items() if now.group not in helpers and is_worker(p)}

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
            gpus = self.gpus.finish(swept.survivors, hurry())
            note("checked")
        return e.Cleared(time.time() - time.monotonic(), *swept, gpus)
