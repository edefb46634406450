"""Has Hypothesis take the same steps in all ranks of a test, so that their collectives match."""

import sys
import warnings
import zlib
from collections.abc import Callable
from enum import IntEnum
from functools import wraps
from typing import Any

import pytest

from ...._rank import current, failures

_DIVERGED = (
    "the ranks have drawn different examples. "
    "What a test draws, as with data.draw(), must not depend on its rank"
)


class _Result(IntEnum):
    PASSED = 0
    REJECTED = 1
    FAILED = 2


class _PeerFailed(Exception):
    """Makes this rank shrink the example along with the one in which it failed."""


class _Over(BaseException):
    """Carries an error past Hypothesis, which would try more examples with the peers gone."""


def freeze_constants() -> None:
    """Before any fixture. It draws on those of the user's modules, which one rank may import."""
    providers = sys.modules.get("hypothesis.internal.conjecture.providers")
    if collect := getattr(providers, "_get_local_constants", None):
        constants = collect()
        vars(providers)["_get_local_constants"] = lambda: constants


def install(item: Any, seed: int) -> None:
    """Just before the call of a test."""
    if (core := sys.modules.get("hypothesis.core")) and core.global_force_seed is None:
        # As --hypothesis-seed does. That also turns off the database, for which ranks would race.
        vars(core)["global_force_seed"] = seed
        warnings.filterwarnings("ignore", f"The --hypothesis-seed={seed} option has no effect")
    test = getattr(item.obj, "__func__", item.obj)
    if not getattr(test, "is_hypothesis_test", False):
        return
    if hasattr(test, "hypothesis"):
        _keep_in_step(test)
    elif stateful := sys.modules.get("hypothesis.stateful"):  # it applies @given as it runs
        given = stateful.given
        vars(stateful)["given"] = lambda *args: lambda run: _keep_in_step(given(*args)(run))
    item.obj = _unwrapping(item.obj)


def _keep_in_step(test: Any) -> Any:
    from hypothesis import HealthCheck, Phase, settings

    given = test._hypothesis_internal_use_settings
    is_default = given.deadline == settings.get_profile("default").deadline
    test._hypothesis_internal_use_settings = settings(
        given,
        deadline=None if is_default else given.deadline,  # a rank's time includes its waits
        suppress_health_check=[*given.suppress_health_check, HealthCheck.too_slow],
        phases=[each for each in given.phases if each != Phase.target],  # each has its own scores
        report_multiple_bugs=False,  # a peer cannot tell one error from another
    )
    test.hypothesis.inner_test = _agreeing(test.hypothesis.inner_test)
    return test


def _unwrapping(test: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(test)
    def call(*args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        try:
            return test(*args, **keywords)
        except _PeerFailed:  # which is that peer's to report
            return None
        except _Over as over:
            [carried] = over.args
        if carried:
            raise carried  # out here, so that it keeps the context that it had
        return None

    return call


def _agreeing(example: Callable[..., Any]) -> Callable[..., Any]:
    """What Hypothesis draws next depends on each example's result, so all must see the same."""
    import torch
    import torch.distributed as dist
    from hypothesis.control import current_build_context
    from hypothesis.errors import UnsatisfiedAssumption

    if not dist.is_initialized():
        return example
    world, group = dist.group.WORLD, dist.new_group(backend="gloo")

    def agree(own: _Result, failure: BaseException | None = None) -> int:
        drawn = zlib.crc32(repr(getattr(current_build_context().data, "choices", ())).encode())
        facts = torch.tensor([own, drawn, -drawn], device="cpu")
        if dist.group.WORLD is world:  # else the test has destroyed our group
            dist.all_reduce(facts, dist.ReduceOp.MAX, group)
        worst, highest, lowest = facts.tolist()
        if highest != -lowest:  # as a failure between two draws brings about, too
            raise _Over(failure if worst == _Result.FAILED else RuntimeError(_DIVERGED))
        return int(worst)

    @wraps(example)
    def agreeing(*args: Any, **keywords: Any) -> Any:
        __tracebackhide__ = True
        failure = None
        try:
            try:
                returned, own = example(*args, **keywords), _Result.PASSED
            except UnsatisfiedAssumption:
                returned, own = None, _Result.REJECTED
            except (Exception, pytest.fail.Exception) as error:
                if not _ends_the_job(error):
                    agree(_Result.FAILED, failure := error)
                raise
            result = agree(own)
        except BaseException as error:
            if _ends_the_job(error):
                raise _Over(failure or error) from None
            raise
        if result:
            raise _PeerFailed if result == _Result.FAILED else UnsatisfiedAssumption
        return returned

    return agreeing


def _ends_the_job(error: BaseException) -> bool:
    is_stop = current.rank and current.rank.pending.is_ours(error)
    return bool(is_stop) or failures.has_lost_contact(error)
