"""Meets the other nodes through torchelastic's rendezvous. Only this imports torch."""

import json
import logging
import os
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from typing import Any, TypeVar

from .._cli.plan import Plan
from .._report import wording
from .._report.console import Console
from .._supervisor import variables
from .._system.errors import LaunchError
from .._system.signals import background
from . import links as mesh
from .nodes import Nodes

T = TypeVar("T")
_NOTICE_AFTER = 15.0


class Cluster:
    def __init__(self, plan: Plan, console: Console, check_interrupt: Callable[[], None]) -> None:
        self._plan, self._meeting = plan, plan.meeting
        self._console, self._check_interrupt = console, check_interrupt
        host = self._meeting.host or variables.LOOPBACK
        self._host = host
        self._endpoint = (
            f"[{host}]:{plan.meeting.port}" if ":" in host else f"{host}:{plan.meeting.port}"
        )
        self._static = plan.meeting.backend == "static"
        self._handler: Any = None
        self._store: Any = None
        self._round = 0
        if self._static and plan.meeting.node_rank == 0:
            variables.reserve_port(plan.meeting.port).close()
        # For this process only: the ranks' environment has been copied already.
        os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "FATAL")  # we report the errors, once
        os.environ["TORCH_DISABLE_SHARE_RDZV_TCP_STORE"] = "1"  # each attempt gets a fresh one

    def meet(self, restarts: int) -> tuple[variables.World, Nodes]:
        world, nodes = self._interruptibly(lambda: self._meet(restarts))
        if world.node == 0 and world.nodes < self._meeting.max_nodes:
            background("newcomers", lambda: self._watch_for_newcomers(nodes))
        return world, nodes

    def close(self) -> None:
        if self._handler and self._round:
            background("rendezvous", self._shut_down).join(2)

    def _shut_down(self) -> None:
        with suppress(Exception):  # its host may have left already
            self._handler.shutdown()

    def _interruptibly(self, work: Callable[[], T]) -> T:
        """torch's calls take no signals, so they run on a thread that we can walk away from."""
        results: list[T] = []
        errors: list[Exception] = []

        def run() -> None:
            try:
                results.append(work())
            except Exception as error:
                errors.append(error)

        thread, notice = background("rendezvous", run), time.monotonic() + _NOTICE_AFTER
        while thread.is_alive():
            self._check_interrupt()
            thread.join(0.05)
            if time.monotonic() > notice:
                notice = float("inf")
                self._console.say(f"waiting for the other nodes at {self._endpoint}")
        if errors:
            first_line = str(errors[0]).strip().partition("\n")[0]
            reason = wording.printable(first_line) or type(errors[0]).__name__
            raise LaunchError(f"the rendezvous at {self._endpoint} failed: {reason}")
        return results[0]

    def _create_handler(self) -> Any:
        from torch.distributed.elastic.rendezvous import RendezvousParameters, registry

        logging.getLogger("torch.distributed.elastic").setLevel(logging.ERROR)
        meeting = self._meeting
        options = {**meeting.options, **({"rank": meeting.node_rank} if self._static else {})}
        sizes = meeting.min_nodes, meeting.max_nodes
        parameters = RendezvousParameters(
            meeting.backend,
            self._endpoint,
            meeting.run_id,
            *sizes,
            meeting.local_address,
            **options,
        )
        if not self._may_host(parameters):
            key, default = ("timeout", 600) if self._static else ("read_timeout", 60)
            self._await_host(int(meeting.options.get(key, default)))
        return registry.get_rendezvous_handler(parameters)

    def _may_host(self, parameters: Any) -> bool:
        from torch.distributed.elastic.rendezvous import utils

        if self._static:
            return self._meeting.node_rank == 0
        is_ours = getattr(utils, "_matches_machine_hostname", lambda host: True)
        told = parameters.get_as_bool("is_host")
        return bool(is_ours(self._host) if told is None else told)

    def _await_host(self, seconds: int) -> None:
        """torch would wait twice as long, back off by seconds, and not say what went wrong."""
        deadline = time.monotonic() + seconds
        while True:
            try:
                socket.create_connection((self._host, self._meeting.port), timeout=2).close()
                return
            except OSError as error:
                if time.monotonic() > deadline:
                    raise LaunchError(
                        f"no answer in {seconds} s ({error.strerror or error})"
                    ) from None
            time.sleep(0.1)

    def _meet(self, restarts: int) -> tuple[variables.World, Nodes]:
        from torch.distributed import PrefixStore

        self._handler = self._handler or self._create_handler()
        met = self._handler.next_rendezvous()
        store, node, count = (
            met if isinstance(met, tuple) else (met.store, met.rank, met.world_size)
        )
        # A static rendezvous hands out the same keys each round.
        store = PrefixStore(f"nccl_spawn/{self._round * self._static}", store)
        plan, run_id = self._plan, self._meeting.run_id
        store.set(f"node/{node}", json.dumps([plan.nprocs, plan.role, restarts]))
        roster = [json.loads(store.get(f"node/{other}")) for other in range(count)]
        if node == 0:
            address = self._own_address()
            endpoint = mesh.listen(address)
            hub = [
                address,
                self._host_store(address),
                endpoint.getsockname()[1],
                os.urandom(16).hex(),
            ]
            store.set("hub", json.dumps(hub))
        address, port, hub_port, token = json.loads(store.get("hub"))
        if node != 0:
            endpoint = socket.create_connection((address, hub_port), timeout=mesh.SILENCE)
        self._round += 1

        def ranks(nodes: list[Any], role: str | None = None) -> int:
            return sum(size for size, its_role, _ in nodes if role in (None, its_role))

        world = variables.World(
            address,
            port,
            plan.nprocs,
            ranks(roster),
            run_id,
            first_rank=ranks(roster[:node]),
            node=node,
            nodes=count,
            role=plan.role,
            role_first_rank=ranks(roster[:node], plan.role),
            role_size=ranks(roster, plan.role),
            restarts=max(each for _, _, each in roster),
            max_restarts=plan.max_restarts,
            agent_store=True,
        )
        return world, Nodes(mesh.Mesh(node, count, token, endpoint))

    def _own_address(self) -> str:
        if self._static or self._host in ("localhost", variables.LOOPBACK):
            return self._host
        return self._meeting.local_address or socket.getfqdn()

    def _host_store(self, address: str) -> int:
        """Return the port of a store for the ranks that no earlier attempt has used."""
        from torch.distributed import TCPStore

        if self._static and self._round == 0:
            return self._meeting.port  # the rendezvous's own, as under torchrun
        self._store = TCPStore(address, 0, None, True, timedelta(seconds=60), False)
        return int(self._store.port)

    def _watch_for_newcomers(self, nodes: Nodes) -> None:
        with suppress(Exception):  # without the store nobody can join, and the job can go on
            while not nodes.closed:
                time.sleep(max(self._meeting.interval, 0.01))
                if not nodes.closed and self._handler.num_nodes_waiting():
                    nodes.resize()
