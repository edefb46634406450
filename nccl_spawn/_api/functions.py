"""start() and run()."""

import os
import sys
import warnings
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import TYPE_CHECKING, Any, TypeVar, cast

from .._protocol import settings
from .._system import collector

if TYPE_CHECKING:
    from torch.multiprocessing import ProcessContext

T = TypeVar("T")


def start(
    fn: Callable[..., object],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    join: bool = True,
    daemon: bool = False,
    start_method: str = "spawn",
    *,
    shutdown_timeout: float | None = None,
    abort_after: float | None = None,
    timeout: float | None = None,
    hang_timeout: float | None = None,
    report: str | os.PathLike[str] | None = None,
) -> "ProcessContext | None":
    """Run `fn(i, *args)` in `nprocs` processes, as torch.multiprocessing.start_processes does.

    When it returns or raises, no process of the job is left. An interrupted rank is a failure.
    A setting left at None comes from its NCCL_SPAWN_* variable, or has its default.

    Args:
        shutdown_timeout: seconds that ranks get to clean up before they are killed (30).
        abort_after: seconds that a stuck rank waits in a stop before it is freed (1).
        timeout: seconds after which the job is stopped with a TimeoutError (no limit).
        hang_timeout: stop with a TimeoutError at a deadlock, or when no operation of a process
            group has begun or ended for so many seconds (never).
        report: the path of a JSON report to write (none).

    Returns:
        None, or a ProcessContext if `join` is false.
    """
    given = {"shutdown_timeout": shutdown_timeout, "abort_after": abort_after, "timeout": timeout}
    call, nprocs, resolved = _checked(
        fn, args, nprocs, **given, hang_timeout=hang_timeout, report=report
    )
    if sys.platform != "linux":
        from torch.multiprocessing import start_processes

        warnings.warn(
            "nccl_spawn supervises jobs only on Linux; using torch's launcher", stacklevel=2
        )
        return start_processes(*call, nprocs, join, daemon, start_method)
    with collector.paused():
        from .function_job import FunctionJob
        from .spawning import Spawner

    if not join:
        from .context import Context

    job = FunctionJob(Spawner(call, start_method, daemon, collect=False), nprocs, resolved)
    job.run(join, daemon)
    return None if join else Context(job)


def run(
    fn: Callable[..., T],
    args: Iterable[Any] = (),
    nprocs: int = 1,
    *,
    preload: Iterable[str] = (),
    shutdown_timeout: float | None = None,
    abort_after: float | None = None,
    timeout: float | None = None,
    hang_timeout: float | None = None,
    report: str | os.PathLike[str] | None = None,
) -> list[T]:
    """Run `fn(rank, *args)` in `nprocs` processes and return the results, in order of rank.

    `fn` may be a lambda or a closure, and `__main__` is not imported again. Ranks get torchrun's
    variables, so `init_process_group()` needs no address. Tensors come back as CPU copies. A
    rank's own exception is the `__cause__` of the one raised here. The settings are start()'s.

    Args:
        preload: modules to import once, in a fork server that forks the ranks of this call and
            of later ones.
    """
    given = {"shutdown_timeout": shutdown_timeout, "abort_after": abort_after, "timeout": timeout}
    call, nprocs, resolved = _checked(
        fn, args, nprocs, **given, hang_timeout=hang_timeout, report=report
    )
    modules = _module_names(preload)
    if sys.platform != "linux":
        raise NotImplementedError("nccl_spawn.run works only on Linux")
    with collector.paused():
        from .._supervisor import variables
        from .function_job import FunctionJob, private_world
        from .spawning import Spawner

    with ExitStack() as stack:
        warm, defaults = None, variables.defaults(nprocs, os.environ)
        if modules:
            from .kept_warm import kept_warm

            settings.check_working_folder()
            warm = stack.enter_context(kept_warm(modules, defaults, resolved.timeout))
        place = stack.enter_context(private_world(nprocs, defaults))
        job = FunctionJob(Spawner(call, "spawn", False, True, warm), nprocs, resolved, place)
        job.run(join=True, daemon=False)
    return cast("list[T]", job.results())


def _module_names(preload: Iterable[str]) -> tuple[str, ...]:
    names = tuple(preload) if isinstance(preload, Iterable) else (preload,)
    if isinstance(preload, str) or not all(isinstance(name, str) for name in names):
        raise TypeError(f'preload must be a list of names, such as ["torch"], not {preload!r}')
    return names


def _checked(
    fn: Callable[..., object], args: Iterable[Any], nprocs: int, **given: object
) -> tuple[tuple[Callable[..., object], tuple[Any, ...]], int, settings.Settings]:
    import multiprocessing

    # multiprocessing sets this while a new process imports `__main__`.
    if getattr(multiprocessing.current_process(), "_inheriting", False):
        raise RuntimeError(
            "a job was started while a rank was importing the main module. "
            'Put the call under `if __name__ == "__main__":`'
        )
    if not callable(fn):
        raise TypeError(f"fn must be callable, not {fn!r}")
    if not isinstance(args, Iterable):
        raise TypeError(f"args must be a tuple of arguments, not {args!r}")
    resolved = settings.resolve(**given)
    nprocs = settings.rank_count("nprocs", nprocs)
    if sys.platform == "linux":
        with collector.paused():
            from .._report.json_file import check

        check(resolved.report)
    return (fn, tuple(args)), nprocs, resolved
