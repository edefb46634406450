"""Has Hypothesis take the same steps in all ranks of a test, so that their collectives match."""

import sys
import warnings
from collections.abc import Callable, Generator
from enum import IntEnum
from functools import wraps
from typing import Any

import pytest

from ...._rank import current, failures


class _Result(IntEnum):
    PASSED = 0
    REJECTED = 1
    FAILED = 2


class _PeerFailed(Exception):
    """Makes this rank shrink the example along with the one in which it failed."""


class _Over(BaseException):
    """Carries an error past Hypothesis, which would try more examples with the peers gone."""


def in_step(item: Any, seed: int) -> Generator[None, None, None]:
    """For a hook to yield from, around the call of a test."""
    if (core := sys.modules.get("hypothesis.core")) and core.global_force_seed is None:
        # As --hypothesis-seed does. That also turns off the database, for which ranks would race.
        vars(core)["global_force_seed"] = seed
        warnings.filterwarnings("ignore", f"The --hypothesis-seed={seed} option has no effect")
    test = getattr(item.obj, "__func__", item.obj)
    if getattr(test, "is_hypothesis_test", False) and hasattr(test, "hypothesis"):
        _leave_out_the_clock(test)
        test.hypothesis.inner_test = _agreeing(test.hypothesis.inner_test)
    carried = None
    try:
        yield
    except _PeerFailed:  # which is that peer's to report
        pass
    except _Over as over:
        [carried] = over.args
    if carried:  # out here, so that it keeps the context that it had
        raise carried


def _ends_the_job(error: BaseException) -> bool:
    is_stop = current.rank and current.rank.pending.is_ours(error)
    return bool(is_stop) or failures.has_lost_contact(error)


def _leave_out_the_clock(test: Any) -> None:
    """A rank's time includes its wait for the others. A deadline that the user has chosen stays."""
    from hypothesis import HealthCheck, settings

    if given := getattr(test, "_hypothesis_internal_use_settings", None):
        is_default = given.deadline == settings.get_profile("default").deadline
        test._hypothesis_internal_use_settings = settings(
            given,
            deadline=None if is_default else given.deadline,
            suppress_health_check=[*given.suppress_health_check, HealthCheck.too_slow],
            report_multiple_bugs=False,  # a peer cannot tell one error from another
        )


def _agreeing(example: Callable[..., Any]) -> Callable[..., Any]:
    """What Hypothesis draws next depends on each example's result, so all must see the same."""
    import torch
    import torch.distributed as dist
    from hypothesis.errors import UnsatisfiedAssumption

    if not dist.is_initialized():
        return example
    world, group = dist.group.WORLD, dist.new_group(backend="gloo")

    def worst(own: _Result) -> int:
        result = torch.tensor(int(own), device="cpu")
        if dist.group.WORLD is world:  # else the test has destroyed our group
            dist.all_reduce(result, dist.ReduceOp.MAX, group)
        return int(result)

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
                    failure = error
                    worst(_Result.FAILED)
                raise
            result = worst(own)
        except BaseException as error:
            if _ends_the_job(error):
                raise _Over(failure or error) from None
            raise
        if result:
            raise _PeerFailed if result == _Result.FAILED else UnsatisfiedAssumption
        return returned

    return agreeing
