"""The entry point of `nccl-jobs`."""

import argparse
import json
import re
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any, NoReturn

from .._protocol import visits
from .._report import wording
from .._system.errors import UsageError
from . import finding, listing
from .finding import Found
from .listing import Record

_REDRAW_EVERY = 1.0
_JOB = r"[0-9]{1,9}(\.[0-9]{1,9})?"


def main() -> NoReturn:
    if sys.platform != "linux":
        sys.exit("nccl-jobs: this works only on Linux")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # for `| head`
    for stream in (sys.stdout, sys.stderr):
        stream.reconfigure(errors="backslashreplace")  # type: ignore[union-attr]
    options = _parser().parse_args()
    try:
        sys.exit(options.run(options))
    except UsageError as error:
        print(f"nccl-jobs: {error}", file=sys.stderr)
        sys.exit(2)
    except KeyboardInterrupt:
        sys.exit(130)


def _parser() -> argparse.ArgumentParser:
    about = "List this machine's nccl_spawn jobs, look at one, or stop it."
    parser = argparse.ArgumentParser(prog="nccl-jobs", description=about, allow_abbrev=False)
    parser.set_defaults(run=_list)
    parser.add_argument("--json", action="store_true", help="print JSON instead")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")

    def command(name: str, run: object, text: str) -> argparse.ArgumentParser:
        own = commands.add_parser(name, help=text, description=text, allow_abbrev=False)
        own.set_defaults(run=run)
        as_above: Any = {"action": "store_true", "default": argparse.SUPPRESS}
        own.add_argument("--json", help="print JSON instead", **as_above)
        if run in (_show, _stop):
            which = "its launcher's pid, or its id in the list. Not needed if there is one job"
            which += ". Or the JSON report of one that has ended" * (run is _show)
            own.add_argument("job", nargs="?", metavar="PID", help=which)
        return own

    command("list", _list, "the jobs and their states; also with no command")
    show = command("show", _show, "where each rank is, and who waits for whom")
    show.add_argument("--watch", action="store_true", help="redraw it until the job ends")
    stop = command("stop", _stop, "stop a job as SIGTERM would, and wait until it is gone")
    stop.add_argument("--kill", action="store_true", help="give the ranks no time to clean up")
    command("gpus", _gpus, "which processes hold each GPU")
    return parser


def _print(options: argparse.Namespace, view: str, data: object) -> int:
    if options.json:
        print(json.dumps(data, indent=2))
    else:
        from . import views  # a program that asks for JSON does not wait for its library

        screen = views.console()
        screen.print(getattr(views, view)(data, screen.width), soft_wrap=True)
    return 0


def _list(options: argparse.Namespace) -> int:
    return _print(options, "job_table", list(map(listing.job, finding.jobs())))


def _gpus(options: argparse.Namespace) -> int:
    return _print(options, "gpu_table", listing.gpus(finding.jobs()))


def _chosen(name: str | None) -> Found:
    if name is not None and not re.fullmatch(_JOB, name):
        raise UsageError(f"'{wording.printable(name, 40)}' is neither a pid nor a job's id")
    pid, *number = map(int, name.split(".")) if name else [None]
    fitting = [job for job in finding.jobs(pid) if number in ([], [job.id.number])]
    if len(fitting) == 1:
        return fitting[0]
    if fitting:
        raise UsageError(f"name one of these jobs: {', '.join(str(job.id) for job in fitting)}")
    if name is None:
        raise UsageError("no jobs are running")
    around = (job for job in reversed(finding.jobs()) if pid in listing.members(job))
    hint = next((f", but a process of job {job.id}" for job in around), "")
    raise UsageError(f"{name} is not a job of yours{hint}")


def _show(options: argparse.Namespace) -> int:
    if options.job is not None and not re.fullmatch(_JOB, options.job):
        from . import story

        report, text = story.read(options.job)
        print(json.dumps(report, indent=2) if options.json else text)
        return 0
    job = _chosen(options.job)
    if not options.watch:
        return _print(options, "job_in_full", listing.close_up(job))
    if options.json or not sys.stdout.isatty():
        for record in _watched(job):
            print(json.dumps(record)) if options.json else _print(options, "job_in_full", record)
            sys.stdout.flush()
    else:
        from rich.live import Live

        from . import views

        with Live(console=(screen := views.console()), auto_refresh=False) as live:
            for record in _watched(job):
                live.update(views.job_in_full(record, screen.width, True), refresh=True)
    print("nccl-jobs: the job has ended", file=sys.stderr)
    return 0


def _watched(job: Found) -> Iterator[Record]:
    while now := job.again():
        due = time.monotonic() + _REDRAW_EVERY
        yield listing.close_up(now, visits.GLANCE)
        time.sleep(max(0.0, due - time.monotonic()))


def _stop(options: argparse.Namespace) -> int:
    from .stopping import Stopper

    def say(text: str) -> None:
        print(f"nccl-jobs: {wording.printable(text, 1000)}", file=sys.stderr, flush=True)

    job = _chosen(options.job)
    say(f"{'killing' if options.kill else 'stopping'} job {job.id}")
    ending = Stopper(job, options.kill, say).run()
    if options.json:
        print(json.dumps(ending, indent=2))
    for gpu in ending["gpus"]:
        say(wording.gpu(gpu["number"], gpu["state"], gpu["detail"]))
    for each in ending["survivors"]:
        say(f"pid {each['pid']} has outlived SIGKILL: {each['command']}")
    for doubt in ending["doubts"]:
        say(doubt)
    is_unsure = bool(ending["survivors"] or ending["doubts"])
    say(f"the job {'has ended here' if is_unsure else 'is gone'}: {ending['text']}")
    return int(is_unsure or any(gpu["state"] == "held" for gpu in ending["gpus"]))
