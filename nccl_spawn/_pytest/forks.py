"""The fork server from which the ranks of marked tests come."""

import os
from collections.abc import Callable
from contextlib import suppress

from .._api.warm import Warm
from .._protocol.messages import CURRENT_TEST
from .._supervisor import variables
from .._system.errors import LaunchError, UsageError
from .trials import Invocation

_MODULES = ["torch", "torch.distributed", "nccl_spawn._pytest.rank.trial"]


def _environment() -> dict[str, str]:
    """One thread for OpenMP also keeps a fork safe."""
    environment = {**os.environ, **variables.defaults(2, os.environ)}
    environment.pop(CURRENT_TEST, None)
    return environment


class Forks:
    def __init__(self) -> None:
        self._environment = _environment()
        self._early: Warm | None = None
        self._warm: Warm | None = None
        self._collects = True

    def start_early(self) -> None:
        """So that the server imports torch while pytest's process does."""
        with suppress(LaunchError, OSError):  # each marked test will fail with it
            self._early = Warm(_MODULES, self._environment, collects=True)

    def end_of_collection(self) -> None:
        """The ranks get the variables of this moment, whatever a plain test does to them later."""
        if (environment := _environment()) != self._environment:
            self._environment = environment
            self.close()

    def ready(self, invocation: Callable[[], Invocation], warn: Callable[[str], None]) -> Warm:
        if self._warm and self._warm.server.is_alive:
            return self._warm
        early, self._early = self._early, None
        self.close()
        if self._collects:
            self._warm = early or Warm(_MODULES, self._environment, collects=True)
            self._warm.share_path()
            self._warm.server.call("_pytest.rank.collection.warm_up", invocation())
            try:
                self._warm.settle()
            except UsageError as error:
                self._warm, self._collects = None, False
                warn(f"each rank imports the tests for itself, which is slow: {error}")
        self._warm = self._warm or Warm(_MODULES, self._environment).settle()
        return self._warm

    def close(self) -> None:
        early, warm, self._early, self._warm = self._early, self._warm, None, None
        if early:
            early.server.close(patience=0)
        if warm:
            warm.server.close()
