"""The command line's flags: torchrun's, and ours."""

import argparse
import os
import re
import sys
from collections.abc import Sequence
from typing import Any, NoReturn

from .._protocol import settings
from .._system.errors import UsageError

_SWITCH = ""
# By heading: the name, a short form, the value's name or _SWITCH, and the help.
_FLAGS = {
    "what most jobs need": [
        (
            "nproc-per-node",
            "",
            "N",
            "ranks on this node: N, auto, cpu, gpu or xpu (default 1, or under srun its GPUs)",
        ),
        ("module", "-m", _SWITCH, "run SCRIPT as a module, like python -m"),
        ("no-python", "", _SWITCH, "run SCRIPT as any other command, once for each rank"),
        ("wrap", "", _SWITCH, "run one command that starts its own ranks, such as torchrun"),
        *(
            (name.replace("_", "-"), "", "FILE" if name == "report" else "SECONDS", text)
            for name, text in settings.HELP.items()
        ),
    ],
    "start-up and restarts": [
        ("preload", "", "MODULE[,MODULE]", "import these once, and fork the ranks from that"),
        ("max-restarts", "", "N", "start the ranks again after a failure, N times at most"),
        ("requeue", "", _SWITCH, "requeue the SLURM job after its warning signal and a clean stop"),
    ],
    "output": [
        ("log-dir", "", "FOLDER", "where log files go (default: a new temporary folder)"),
        (
            "redirects",
            "-r",
            "STREAMS",
            "to files: 1 stdout, 2 stderr, 3 both, or by rank as 0:1,1:3",
        ),
        ("tee", "-t", "STREAMS", "to files and to the terminal, with each line's rank"),
        ("local-ranks-filter", "", "RANKS", "show only these local ranks, such as 0,1"),
        (
            "log-line-prefix-template",
            "",
            "TEXT",
            "starts each line of --tee; may use ${role_name} ${local_rank} ${rank} ${hostname}",
        ),
        ("duplicate-stdout-filters", "", "TEXT[,TEXT]", "copy --tee's lines with these to a file"),
        ("duplicate-stderr-filters", "", "TEXT[,TEXT]", "the same for stderr"),
        ("role", "", "NAME", "the ranks' role, which is in --tee's default prefix"),
    ],
    "several nodes": [
        ("nnodes", "", "N[:MAX]", "the number of nodes, or a range (default: srun's, else 1)"),
        ("node-rank", "", "N", "this node's number, for the static rendezvous"),
        ("master-addr", "", "HOST", "node 0's address, for the static rendezvous"),
        ("master-port", "", "PORT", "its port (default: a free one on one node, else 29500)"),
        ("rdzv-backend", "", "NAME", "static (default) or c10d"),
        ("rdzv-endpoint", "", "HOST:PORT", "where the nodes meet"),
        ("rdzv-id", "", "ID", "the job's name, the same on every node"),
        ("rdzv-conf", "", "KEY=VALUE,...", "settings of the rendezvous, such as join_timeout=60"),
        ("local-addr", "", "HOST", "the address at which other nodes reach this one"),
        ("monitor-interval", "", "SECONDS", "how often to look for nodes that wait to join"),
        ("standalone", "", _SWITCH, "one node and a free port, whatever the flags above say"),
    ],
    "seldom needed": [
        ("numa-binding", "", "MODE", "bind ranks to CPUs: node, socket, exclusive or core-complex"),
        ("virtual-local-rank", "", _SWITCH, "each rank sees only its own GPU, and LOCAL_RANK=0"),
        ("signals-to-handle", "", "NAMES", "SIGUSR1 or SIGUSR2, if named, stop the job too"),
        ("run-path", "", _SWITCH, "run SCRIPT as a Python script, whatever -m or --no-python say"),
        ("start-method", "", "NAME", "no effect: each rank is a new process; see --preload"),
        ("exit-barrier-timeout", "", "SECONDS", "no effect: nodes wait for each other's work"),
        ("logs-specs", "", "NAME", "only default"),
        ("event-log-handler", "", "NAME", "only null; see --report"),
    ],
}
_OURS = {"abort-after", "timeout", "hang-timeout", "report", "preload", "wrap", "requeue"}
_WITH_WRAP = {
    *("wrap", "help", "max-restarts", "signals-to-handle"),
    *(name.replace("_", "-") for name in settings.HELP),
    *(flag[0] for flag in _FLAGS["output"]),
}
_SHAPE = ("nproc-per-node", "nnodes", "node-rank")  # for these, a default would run another job
# For the others, torchrun takes an empty value as the default, and so do we.
_NEVER_EMPTY = (
    *_SHAPE,
    *("max-restarts", "monitor-interval"),
    *("master-port", "rdzv-backend", "redirects", "tee"),
)
_REFUSED = {"print-completion": "there is no completion script"}


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(message)


class _Refuse(argparse.Action):
    def __call__(self, *_: Any, **__: Any) -> None:
        name = self.option_strings[0][2:]
        raise UsageError(f"torchrun's --{name} is not supported: {_REFUSED[name]}")


def _spellings(name: str) -> list[str]:
    return list(dict.fromkeys([f"--{name}", f"--{name.replace('-', '_')}"]))


def _parser(for_help: bool = False) -> _Parser:
    parser = _Parser(
        prog="nccl-spawn",
        usage="%(prog)s [FLAGS] SCRIPT [ARGS ...]\n"
        "       %(prog)s [FLAGS] --wrap COMMAND [ARGS ...]",
        description="Run a script as the ranks of a PyTorch job, and leave nothing behind.",
        epilog="kill -URG PID shows where each rank is, and who waits for whom. "
        "torchrun's flags can also be spelled with underscores, or set as PET_* variables.",
        add_help=False,
    )
    for heading, flags in _FLAGS.items():
        group = parser.add_argument_group(heading)
        for name, short, value, text in flags:
            names = [short] * bool(short) + _spellings(name)[: 1 if for_help else 2]
            kind: dict[str, Any] = {"metavar": value} if value else {"action": "store_true"}
            group.add_argument(*names, help=text, default=None, **kind)
    for name in _REFUSED:
        parser.add_argument(*_spellings(name), action=_Refuse, nargs="?", help=argparse.SUPPRESS)
    parser.add_argument("-h", "--help", action="store_true", help=argparse.SUPPRESS)
    return parser


def parse(argv: Sequence[str]) -> tuple[argparse.Namespace, list[str]]:
    """Return the flags, each a string, True or None, and the script with its arguments."""
    own, command = _split(list(argv))
    flags = _parser().parse_args(own)
    if flags.help:
        _parser(for_help=True).print_help()
        sys.exit(0)
    for name in _NEVER_EMPTY:
        if getattr(flags, name.replace("-", "_")) == "":
            raise UsageError(f"--{name} is empty. Is it from a variable that is not set?")
    if flags.wrap:  # PET_* variables are then for the command
        _check_for_wrap(flags)
    flags.variables = {}  # by the flag whose value each has given
    if not flags.wrap:
        _add_variables(flags)
    if flags.shutdown_timeout is None and not os.environ.get("NCCL_SPAWN_SHUTDOWN_TIMEOUT"):
        flags.variables["shutdown-timeout"] = "TORCH_ELASTIC_SHUTDOWN_TIMEOUT"
        flags.shutdown_timeout = os.environ.get("TORCH_ELASTIC_SHUTDOWN_TIMEOUT") or None
    if not command:
        raise UsageError(f"no {'command' if flags.wrap else 'script'} was given; see --help")
    return flags, command


def _split(argv: list[str]) -> tuple[list[str], list[str]]:
    """Find the script ourselves: argparse would look at its arguments too, and drop a `--`."""
    flags = [flag for group in _FLAGS.values() for flag in group]
    valued = {f"--{name}" for name, _, value, _ in flags if value}
    valued |= {short for _, short, value, _ in flags if short and value}
    names = [flag[0] for flag in flags] + list(_REFUSED)
    own: list[str] = []
    while argv and argv[0].startswith("-"):
        word, equals, value = argv.pop(0).partition("=")
        if word == "--":
            break
        # A flag may be shortened, as with torchrun. Its two spellings are not an ambiguity.
        matches = [name for name in names if f"--{name}".startswith(word.replace("_", "-"))]
        word = "--help" if word == "--h" else f"--{matches[0]}" if len(matches) == 1 else word
        if argv and word in valued and not equals:
            equals, value = "=", argv.pop(0)  # joined, so that a negative number gets our message
        own.append(word + equals + value)
    return own, argv


def _check_for_wrap(flags: argparse.Namespace) -> None:
    for key, value in vars(flags).items():
        if value is not None and (name := key.replace("_", "-")) not in _WITH_WRAP:
            raise UsageError(f"--{name} cannot go with --wrap, whose command starts the ranks")


def _add_variables(flags: argparse.Namespace) -> None:
    is_inherited = flags.node_rank is None
    for name, advice in _REFUSED.items():
        if os.environ.get(variable := _variable(name), "") not in ("", "0"):
            raise UsageError(f"{variable}, torchrun's --{name}, is not supported: {advice}")
    for name, _, value, _ in (flag for group in _FLAGS.values() for flag in group):
        key, given = name.replace("-", "_"), os.environ.get(_variable(name))
        if given == "" and name in _SHAPE and getattr(flags, key) is None:
            raise UsageError(f"{_variable(name)} is empty. Give it a value, or unset it")
        if given and name not in _OURS and getattr(flags, key) is None:
            if not value and not given.isdecimal():
                raise UsageError(f"{_variable(name)} must be 0 or 1, not {given!r}")
            setattr(flags, key, given if value else bool(given.strip("0")))
            flags.variables[name] = _variable(name)
    if is_inherited and (flags.standalone or (flags.nnodes or "1").strip() in ("1", "1:1")):
        flags.node_rank = None  # as in a pod that runs a job of its own


def as_given(text: str, flags: argparse.Namespace) -> str:
    """With the variable in place of each flag that nobody has typed."""
    return re.sub(r"--([a-z-]+)", lambda flag: flags.variables.get(flag[1], flag[0]), text)


def _variable(name: str) -> str:
    return "PET_" + name.replace("-", "_").upper()
