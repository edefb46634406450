"""Meets the other nodes, through torch's stores and rendezvous. Only this imports torch."""

import json
import logging
import os
import socket
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, NamedTuple

from .._policy.events import Event, NodeWaits
from .._report import wording
from .._report.console import Console
from .._supervisor import variables
from .._system.errors import LaunchError, UsageError
from .._system.threads import background
from . import addresses, gate, roll_call
from .terms import Arrival, Meeting, common_terms

_NOTICE_AFTER, _NOTICE_EVERY = 15.0, 20.0  # again only if the reason is another
_ASKING = 3
_LINGER = 1.0  # the store may be ours, and the others have yet to read why they cannot run
_SECOND_HOST = "Does another launcher have --node-rank 0?"


class Round(NamedTuple):
    world: variables.World
    endpoint: socket.socket  # node 0's listener, or another node's connection to it
    token: bytes
    speaker: int | None  # the first node that writes to our log, unless we are that one


def _reason(error: Exception) -> str:
    text = str(error).strip().partition("\n")[0]
    text = text.replace("See inner exception for details.", "Its host's job may have ended.")
    hint = f". {_SECOND_HOST}" if "address already in use" in text.lower() else ""
    return (wording.printable(text) or type(error).__name__) + hint


class Rendezvous:
    def __init__(self, meeting: Meeting, console: Console, pause: Callable[[], None]) -> None:
        """`pause` waits a moment, and raises if the job has been stopped."""
        self._meeting, self._console, self._pause = meeting, console, pause
        host = self._host = meeting.host or variables.LOOPBACK
        self._address = f"[{host}]:{meeting.port}" if ":" in host else f"{host}:{meeting.port}"
        self._static = meeting.backend == "static"
        self._handler: Any = None  # c10d's
        self._store: Any = None  # the one at the meeting's address
        self._ranks_store: Any = None
        self._round = 0
        self._has_torch, self._last_notice = False, ""
        self._errors: list[Exception] = []
        if self._static and meeting.node_rank == 0:
            try:
                variables.reserve_port(meeting.port).close()
            except UsageError as error:
                raise UsageError(f"{error}. {_SECOND_HOST}") from None
        # For this process only: the ranks' environment has been copied already.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")  # we report the errors, once
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # each attempt gets a fresh one

    def meet(
        self,
        nprocs: int,
        role: str,
        restarts: int,
        max_restarts: int,
        hang_timeout: float | None,
        log: str,
    ) -> Round:
        """torch's calls take no signals, so they run on a thread that we can walk away from."""
        terms = common_terms(self._meeting, max_restarts, hang_timeout)
        own = Arrival(
            os.uname().nodename, self._meeting.node_rank, terms, nprocs, role, restarts, log
        )
        rounds: list[Round] = []
        self._in_background(lambda: rounds.append(self._meet(own, max_restarts)))
        notice = time.monotonic() + _NOTICE_AFTER
        while not rounds and not self._errors:
            self._pause()
            if time.monotonic() > notice:
                notice = time.monotonic() + _NOTICE_EVERY
                background("notice", self._say_why)
        if rounds:
            self._errors.clear()
            return rounds[0]
        error = self._errors[0]
        if isinstance(error, roll_call.Disagreement):
            time.sleep(_LINGER)
            raise LaunchError(f"the nodes disagree: {error}")
        raise LaunchError(f"the rendezvous at {self._address} failed: {_reason(error)}")

    def _say_why(self) -> None:
        """The store's client is blocked in the rendezvous, so this takes another."""
        number = self._round
        why = self._obstacle() if self._has_torch else "this one is still importing torch"
        if not why:
            with suppress(Exception):
                why = self._who_is_missing(self._open_store(False, _ASKING))
        text = f"waiting for the other nodes at {self._address}" + f": {why}" * bool(why)
        if number == self._round and text != self._last_notice:
            self._console.say(text)
        self._last_notice = text

    def _who_is_missing(self, store: Any) -> str:
        from torch.distributed import PrefixStore

        if self._static:
            return roll_call.missing(PrefixStore(f"nccl_spawn/{self._round}", store))
        come = store.add(f"nccl_spawn/come/{self._meeting.run_id}/{self._round}", 0)
        return (
            f"{come} of the {self._meeting.min_nodes} that it takes have come with this --rdzv-id"
        )

    def watch_for_newcomers(self, post: Callable[[Event], None]) -> Callable[[], None]:
        """Return what ends the watch."""
        over = threading.Event()

        def watch() -> None:
            with suppress(Exception):  # without the store nobody can join, and the job can go on
                while not over.wait(max(self._meeting.interval, 0.01)):
                    if self._handler.num_nodes_waiting() and not over.is_set():
                        post(NodeWaits())

        background("newcomers", watch)
        return over.set

    def close(self) -> None:
        if self._handler and self._round:  # its host may have left already
            self._in_background(self._handler.shutdown).join(2)

    def _in_background(self, work: Callable[[], object]) -> threading.Thread:
        def run() -> None:
            try:
                work()
            except Exception as error:
                self._errors.append(error)

        return background("rendezvous", run)

    def _meet(self, own: Arrival, max_restarts: int) -> Round:
        import torch.distributed  # noqa: F401

        self._has_torch = True
        store, node, roster = self._gather_static(own) if self._static else self._gather_c10d(own)
        if node == 0:
            address = self._own_address()
            endpoint = gate.listen(address)
            ports = self._host_store(), endpoint.getsockname()[1]
            offered = addresses.offered(address, self._meeting.local_address)
            store.set("hub", json.dumps([offered, *ports, gate.new_token().hex()]))
        offered, port, hub_port, token = json.loads(store.get("hub"))
        if node == 0:
            is_reached = port == self._meeting.port or addresses.is_own(address)
            address = address if is_reached else variables.LOOPBACK
        else:
            endpoint, reached = addresses.dial(offered, hub_port)
            address = offered[0] if port == self._meeting.port else reached
            endpoint.sendall(gate.greeting(bytes.fromhex(token), node))
        self._round += 1

        def ranks(nodes: list[Arrival], role: str | None = None) -> int:
            return sum(each.nprocs for each in nodes if role in (None, each.role))

        world = variables.World(
            address,
            port,
            own.nprocs,
            ranks(roster),
            self._meeting.run_id,
            first_rank=ranks(roster[:node]),
            node=node,
            nodes=len(roster),
            role=own.role,
            role_first_rank=ranks(roster[:node], own.role),
            role_size=ranks(roster, own.role),
            restarts=max(each.restarts for each in roster),
            max_restarts=max_restarts,
            agent_store=True,
        )
        speaker = next((n for n, each in enumerate(roster[:node]) if each.log == own.log), None)
        return Round(world, endpoint, bytes.fromhex(token), speaker)

    def _gather_static(self, own: Arrival) -> tuple[Any, int, list[Arrival]]:
        from torch.distributed import PrefixStore

        if self._store is None:
            seconds = int(self._meeting.options.get("timeout", 600))
            if own.node != 0:
                self._await_host(seconds)
            self._store = self._open_store(own.node == 0, seconds)
            roll_call.mark_static(self._store)
        store = PrefixStore(f"nccl_spawn/{self._round}", self._store)
        return store, own.node, roll_call.take_static(store, own, self._meeting.max_nodes)

    def _gather_c10d(self, own: Arrival) -> tuple[Any, int, list[Arrival]]:
        from torch.distributed import PrefixStore

        if self._handler is None:
            seconds = int(self._meeting.options.get("read_timeout", 60))
            self._handler = self._create_handler(seconds)
            self._store = self._open_store(False, seconds)
            side = PrefixStore(f"nccl_spawn/terms/{self._meeting.run_id}", self._store)
            roll_call.check_terms(side, own)
            self._in_background(lambda: self._keep_terms(side, own))
        with suppress(RuntimeError):  # torch's rendezvous reports a store that is gone
            self._store.add(f"nccl_spawn/come/{self._meeting.run_id}/{self._round}", 1)
        met = self._handler.next_rendezvous()
        store, node, nodes = (
            met if isinstance(met, tuple) else (met.store, met.rank, met.world_size)
        )
        store = PrefixStore("nccl_spawn", store)
        return store, node, roll_call.take_elastic(store, own._replace(node=node), nodes)

    def _keep_terms(self, side: Any, own: Arrival) -> None:
        try:
            roll_call.keep_terms(side, self._store, own, lambda: self._round > 0)
        except roll_call.Disagreement:
            raise
        except RuntimeError:  # the store is gone, which torch's rendezvous reports if it matters
            pass

    def _open_store(self, hosted: bool, seconds: int) -> Any:
        from torch.distributed import TCPStore

        where = self._host, self._meeting.port
        return TCPStore(*where, None, hosted, timedelta(seconds=seconds), False, multi_tenant=True)

    def _create_handler(self, seconds: int) -> Any:
        from torch.distributed.elastic.rendezvous import RendezvousParameters, registry, utils

        logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)
        meeting = self._meeting
        parameters = RendezvousParameters(
            meeting.backend,
            self._address,
            meeting.run_id,
            meeting.min_nodes,
            meeting.max_nodes,
            meeting.local_address,
            **meeting.options,
        )
        is_ours = getattr(utils, "_matches_machine_hostname", lambda host: True)
        told = parameters.get_as_bool("is_host")
        if not (is_ours(self._host) if told is None else told):
            self._await_host(seconds)
        return registry.get_rendezvous_handler(parameters)

    def _await_host(self, seconds: int) -> None:
        """torch would wait twice as long, back off by seconds, and not say what went wrong."""
        deadline = time.monotonic() + seconds
        while obstacle := self._obstacle():
            if time.monotonic() > deadline:
                raise LaunchError(f"no answer in {seconds} s: {obstacle}")
            time.sleep(0.1)

    def _obstacle(self) -> str:
        try:
            socket.create_connection((self._host, self._meeting.port), timeout=2).close()
        except socket.gaierror as error:
            return f"that name does not resolve ({error.strerror})"
        except OSError as error:
            return f"that port does not answer ({error.strerror or error})"
        return ""

    def _own_address(self) -> str:
        if self._static or self._host in ("localhost", variables.LOOPBACK):
            return self._host
        return self._meeting.local_address or socket.getfqdn()

    def _host_store(self) -> int:
        """Return the port of a store for the ranks that no earlier attempt has used."""
        from torch.distributed import TCPStore

        if self._static and self._round == 0:
            return self._meeting.port  # the rendezvous's own, as under torchrun
        self._ranks_store = TCPStore(
            variables.LOOPBACK, 0, None, True, timedelta(seconds=60), False
        )
        return int(self._ranks_store.port)
