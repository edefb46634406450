"""The process group that the marker makes for a test."""

import os
from contextlib import suppress
from typing import Any

import pytest

from ..._rank.groups import communicators
from ..._system.pristine import time

_PEERS_WAIT = 0.02
_left_open: list[Any] = []


class Group:
    def __init__(self, backend: str, rank: int) -> None:
        import torch
        import torch.distributed as dist

        self._size = int(os.environ["WORLD_SIZE"])
        self._is_gloo = backend.lower() == "gloo"
        if "nccl" in backend.lower():
            if (found := torch.cuda.device_count()) < self._size:
                reason = f"needs {self._size} GPUs, and there are {found}"
                raise pytest.skip.Exception(reason, _use_item_location=True)
            torch.cuda.set_device(rank)
        dist.init_process_group(backend)
        # A rank whose test is over at once would hang up on a peer that is still connecting.
        self._store = store = dist.distributed_c10d._get_default_store()
        if store.add("nccl_spawn/joined", 1) == self._size:
            store.set("nccl_spawn/all joined", "")
        store.wait(["nccl_spawn/all joined"])

    def leave(self) -> None:
        """After a test that has passed, spare the rank the 20 ms that Gloo's destructor sleeps.

        That finishes queued work and hangs up, which matters only to a peer still in its test.
        """
        groups = communicators.groups()
        if not self._is_gloo or len(groups) != 1 or communicators.has_nccl(groups):
            return
        deadline = time.monotonic() + _PEERS_WAIT
        with suppress(RuntimeError):  # the store has gone, in a stop
            done = self._store.add("nccl_spawn/done", 1)
            while done < self._size and time.monotonic() < deadline:
                time.sleep(0.0005)
                done = self._store.add("nccl_spawn/done", 0)
            if done == self._size:
                _left_open.extend(communicators.backends(groups))
