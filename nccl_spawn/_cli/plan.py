"""Checks the command line's flags, and says what they ask for."""

import os
import re
import sys
from argparse import Namespace
from collections.abc import Callable
from typing import NamedTuple

from .._nodes.terms import Meeting
from .._policy.state import Limits
from .._protocol import settings
from .._protocol.messages import Script
from .._report import json_file
from .._supervisor import variables
from .._system.errors import UsageError
from . import clusters, compatible, devices, numa, program
from .flags import as_given

_STATIC_PORT, _C10D_PORT = 29500, 29400
_LARGEST = 10**9  # of any whole number; torch's timeouts overflow not far above
_MOST_NODES = 1 << 16
_RENDEZVOUS_KEYS = {
    "static": {"timeout"},
    "c10d": {
        *(
            "join_timeout",
            "last_call_timeout",
            "close_timeout",
            "heartbeat_timeout",
            "read_timeout",
        ),
        *("keep_alive_interval", "keep_alive_max_attempt", "is_host"),
    },
}


class Logs(NamedTuple):
    folder: str | None
    redirects: list[int]  # by local rank; bit 1 is stdout and bit 2 stderr
    tee: list[int]
    shown: set[int]
    prefix_template: str
    duplicated: dict[int, list[bytes]]  # by stream: lines with one of these go to one more file
    first: int  # the local rank of our first


class Plan(NamedTuple):
    settings: settings.Settings
    nprocs: int
    script: Script
    python: str | None  # None: --no-python
    preload: list[str]
    max_restarts: int
    role: str
    meeting: Meeting
    logs: Logs
    extra_stops: frozenset[int]
    own_devices: list[dict[str, str]]  # by local rank, the variables of --virtual-local-rank
    cpus: list[list[int]]  # by local rank, for --numa-binding
    wraps: bool
    has_grace: bool  # one was given
    cluster: clusters.Cluster | None
    limits: Limits
    requeued: str | None  # the SLURM job, with --requeue


def make_plan(flags: Namespace, command: list[str], say: Callable[[str], None]) -> Plan:
    try:
        return _plan(flags, command, lambda text: say(f"warning: {as_given(text, flags)}"))
    except UsageError as error:
        raise UsageError(as_given(str(error), flags)) from None


def _plan(flags: Namespace, command: list[str], warn: Callable[[str], None]) -> Plan:
    given = {name: getattr(flags, name) for name in settings.Settings._fields}
    for name, value in given.items():
        if value is not None and name != "report":
            settings.seconds("--" + name.replace("_", "-"), value)
    resolved = settings.resolve(**given)
    json_file.check(resolved.report)
    compatible.check(flags, warn)
    python, script = program.find(flags, command)
    preload = [] if flags.preload is None else flags.preload.split(",")
    if not all(part.isidentifier() for name in preload for part in name.split(".")):
        raise UsageError(
            f"--preload takes module names, such as torch,numpy, not {flags.preload!r}"
        )
    cluster = clusters.fill_in(flags)
    nprocs = _nprocs(flags.nproc_per_node or "1", python or sys.executable)
    # The machine's ranks, of which a task of srun's has one.
    local, own = nprocs, slice(None)
    if task := cluster and cluster.task:
        local, own = task.tasks, slice(task.number, task.number + 1)
    sharing, seen = (1, slice(None)) if task and task.has_own_gpu else (local, own)  # its GPUs
    limits, job = _of_slurm(flags, nprocs, warn)
    return Plan(
        resolved,
        nprocs,
        script,
        python,
        preload,
        _whole("--max-restarts", flags.max_restarts or "0"),
        flags.role or "default",
        _meeting(flags, warn),
        _logs(flags, local, own, warn),
        compatible.extra_stops(flags.signals_to_handle or ""),
        devices.one_for_each(sharing)[seen] if flags.virtual_local_rank else [],
        numa.cpus(flags.numa_binding, sharing, python or sys.executable, warn)[seen],
        bool(flags.wrap),
        bool(flags.shutdown_timeout or os.environ.get("NCCL_SPAWN_SHUTDOWN_TIMEOUT")),
        cluster,
        limits,
        job if flags.requeue else None,
    )


def _of_slurm(
    flags: Namespace, nprocs: int, warn: Callable[[str], None]
) -> tuple[Limits, str | None]:
    if not os.environ.get("SLURM_JOB_ID"):
        if flags.requeue:
            warn("--requeue has no effect outside a SLURM job")
        return Limits(), None
    from . import slurm

    slurm.warn_of_one_cpu(nprocs, warn)
    if clusters.is_in_a_step():
        slurm.warn_of_a_shell(warn)
        launchers = 1 if flags.standalone else _node_range(flags.nnodes or "1")[1]
        if flags.requeue and (tasks := clusters.tasks()) > launchers:
            raise UsageError(
                f"--requeue would end all {tasks} tasks of this step, which do not make one job. "
                "Use a job array"
            )
    return slurm.limits(job := slurm.job_id()), job


def _number(text: str) -> int | None:
    """A whole number, or None. Python refuses to read thousands of digits, so those are cut."""
    digits = text.strip()
    return int(digits.lstrip("0")[:40] or 0) if digits.isdecimal() else None


def _whole(name: str, text: str, highest: int | None = None) -> int:
    number = _number(text)
    if number is None or (highest is not None and number > highest):
        bounds = "0 or more" if highest is None else f"from 0 to {highest}"
        raise UsageError(f"{name} must be a whole number, {bounds}, not {settings.shown(text)}")
    return min(number, _LARGEST)


def _nprocs(text: str, python: str) -> int:
    if (number := _number(text.removeprefix("-"))) is not None:
        return settings.rank_count("--nproc-per-node", -number if text[0] == "-" else number)
    return devices.count(text, python)


def _node_range(text: str) -> tuple[int, int]:
    parts = [_number(part) or 0 for part in text.split(":")]
    if len(parts) > 2 or not 0 < parts[0] <= parts[-1] <= _MOST_NODES:
        raise UsageError(
            f"--nnodes must be N or MIN:MAX, with 1 <= MIN <= MAX <= {_MOST_NODES}, "
            f"not {settings.shown(text)}"
        )
    return parts[0], parts[-1]


def _endpoint(text: str, default_port: int | None) -> tuple[str, int]:
    if "://" in text:
        plain = text.partition("://")[2].strip("/ ")
        raise UsageError(f"--rdzv-endpoint takes HOST:PORT, as in {plain!r}, and not {text!r}")
    host, colon, port = text.strip().rpartition(":")
    if not colon or text.endswith("]"):
        if default_port is None:
            raise UsageError(f"--rdzv-endpoint needs a port for the static rendezvous: {text!r}")
        host, port = text.strip(), str(default_port)
    if not host:
        raise UsageError(f"--rdzv-endpoint must be HOST:PORT, not {text!r}")
    return host.strip("[]"), _whole("the port of --rdzv-endpoint", port, 65535)


def _host(text: str) -> str:
    plain = text.rpartition("://")[2].strip("/ ")
    if with_port := re.fullmatch(r"([^:]*|\[.*]):(\d*)", plain):
        raise UsageError(
            f"--master-addr takes a host alone: give it {with_port[1]!r}, "
            f"and --master-port {with_port[2] or 'PORT'}"
        )
    if "://" in text:
        raise UsageError(f"--master-addr takes a host alone, as in {plain!r}, and not {text!r}")
    return plain.strip("[]")


def _meeting(flags: Namespace, warn: Callable[[str], None]) -> Meeting:
    def unused(reason: str, *names: str) -> None:
        for name in names:
            if getattr(flags, name) is not None:
                warn(f"--{name.replace('_', '-')} has no effect {reason}")
                setattr(flags, name, None)

    least, most = _node_range(flags.nnodes or "1")
    if flags.standalone:
        if least > 1:
            raise UsageError(f"--standalone is for one node, but --nnodes is {flags.nnodes}")
        most = 1
        unused("with --standalone", "rdzv_backend", "rdzv_endpoint", "rdzv_id", "node_rank")
        unused("with --standalone", "master_addr", "master_port")
    backend = flags.rdzv_backend or "static"
    if backend not in _RENDEZVOUS_KEYS:
        raise UsageError(f"--rdzv-backend {backend} is not supported: use static or c10d")
    if backend == "c10d":
        unused("with the c10d rendezvous", "node_rank", "master_addr", "master_port")
    elif least != most:
        raise UsageError("a range in --nnodes needs --rdzv-backend c10d")
    host: str | None
    if flags.rdzv_endpoint:
        unused("with --rdzv-endpoint", "master_addr", "master_port")
        host, port = _endpoint(flags.rdzv_endpoint, _C10D_PORT if backend == "c10d" else None)
    else:
        host = flags.master_addr and _host(flags.master_addr)
        port = _whole("--master-port", flags.master_port or "0", 65535)
        if most > 1:
            host = host or variables.LOOPBACK
            port = port or (_C10D_PORT if backend == "c10d" else _STATIC_PORT)
    if most > 1 and not port:
        raise UsageError("several nodes need a fixed port in --rdzv-endpoint, not 0")
    options = _options(flags.rdzv_conf or "", backend, warn)
    if most == 1:
        unused("on one node", "rdzv_conf")
        host, port = (None, 0) if backend == "c10d" else (host, port)
    return Meeting(
        backend,
        host,
        port,
        flags.rdzv_id or ("none" if port or flags.rdzv_endpoint else variables.new_run_id()),
        least,
        most,
        _whole("--node-rank", flags.node_rank or "0", most - 1),
        flags.local_addr,
        options,
        settings.seconds("--monitor-interval", flags.monitor_interval or 0.1),
    )


def _options(text: str, backend: str, warn: Callable[[str], None]) -> dict[str, str]:
    options = {}
    for item in filter(None, text.split(",")):
        key, _, value = map(str.strip, item.partition("="))
        if not key or not value:
            raise UsageError(f"--rdzv-conf must be KEY=VALUE,..., not {text!r}")
        if key not in _RENDEZVOUS_KEYS[backend]:
            warn(f"{key} in --rdzv-conf has no effect with the {backend} rendezvous")
            continue
        options[key] = value if key == "is_host" else str(_whole(f"{key} in --rdzv-conf", value))
    return options


def _logs(flags: Namespace, nprocs: int, own: slice, warn: Callable[[str], None]) -> Logs:
    """`own`: ours, of the machine's `nprocs` ranks."""
    shown = set(range(nprocs))
    if flags.local_ranks_filter:
        shown = {_whole("--local-ranks-filter", n) for n in flags.local_ranks_filter.split(",")}
        if min(shown) >= nprocs:
            warn(f"--local-ranks-filter hides every rank: the last one here is {nprocs - 1}")
    redirects = _streams("--redirects", flags.redirects or "0", nprocs)
    tee = _streams("--tee", flags.tee or "0", nprocs)
    template = (
        flags.log_line_prefix_template
        or os.environ.get("TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE")
        or "[${role_name}${rank}]:"
    )
    filters = {1: flags.duplicate_stdout_filters, 2: flags.duplicate_stderr_filters}
    duplicated = {stream: _needles(text) for stream, text in filters.items() if text}
    for stream in duplicated:
        if not any(each & stream for each in tee):
            warn(f"--duplicate-std{('out', 'err')[stream - 1]}-filters has no effect without --tee")
    numbers = range(nprocs)[own]
    shown = {index for index, number in enumerate(numbers) if number in shown}
    return Logs(flags.log_dir, redirects[own], tee[own], shown, template, duplicated, numbers[0])


def _needles(text: str) -> list[bytes]:
    """Two commas stand for one."""
    return [os.fsencode(each).replace(b"\0", b",") for each in text.replace(",,", "\0").split(",")]


def _streams(name: str, text: str, nprocs: int) -> list[int]:
    if ":" not in text:
        return [_whole(name, text, 3)] * nprocs
    pairs = (item.partition(":") for item in text.split(","))
    chosen = {_whole(f"a rank in {name}", rank): _whole(name, bits, 3) for rank, _, bits in pairs}
    return [chosen.get(rank, 0) for rank in range(nprocs)]
