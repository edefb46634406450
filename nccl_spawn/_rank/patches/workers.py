"""Has each process that multiprocessing starts offer its stacks, for a picture of a hang."""

import os
import sys
from functools import cache, wraps
from typing import Any

from ..._protocol.frames import module_of
from ..._protocol.pickled_calls import Deferred, by_name
from ..._system import worker_stacks
from .helpers import FIND_US

# `datasets` uses the second, and joblib the third.
MODULES = ("multiprocessing.spawn", "multiprocess.spawn", "joblib.externals.loky.backend.spawn")


@cache
def install_for_forks() -> None:
    os.register_at_fork(after_in_child=_after_fork)


def _after_fork() -> None:
    forker = sys._getframe().f_back
    if forker and module_of(forker).endswith(".popen_fork"):
        worker_stacks.offer()


def install_for_spawn(module: Any) -> None:
    original = module.get_preparation_data
    if hasattr(original, "_offers_stacks"):
        return

    @wraps(original)
    def get_data(*args: Any, **kwargs: Any) -> dict[str, Any]:
        offer = Deferred(exec, FIND_US, {}), Deferred(by_name("_system.worker_stacks.offer"))
        return {**original(*args, **kwargs), "nccl_spawn stacks": offer}

    vars(get_data)["_offers_stacks"] = True
    module.get_preparation_data = get_data
