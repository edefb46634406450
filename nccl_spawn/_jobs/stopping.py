"""Has a job stop itself. If its launcher cannot, this ends the job's processes in its place.

Then no GPU is checked, no stuck rank is freed, and other nodes only see this one fail.
"""

import os
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import nullcontext, suppress

import psutil

from .._protocol import visits
from .._report import wording
from .._system.errors import UsageError
from .._system.guardian_main import LONGEST_SWEEP, ORPHAN_GRACE
from .._system.process import Process
from .._system.sweep import (
    KILL_WAIT,
    Members,
    is_worker,
    resume,
    send_to_all,
    sweep,
    wait_until_gone,
)
from .asking import Summary, Visit
from .finding import Found, is_paused
from .listing import Record

_SILENCE = 5.0  # then the launcher counts as wedged
_LOOK_EVERY = 0.25
_EXIT_WAIT = 5.0


class Stopper:
    def __init__(self, job: Found, at_once: bool, say: Callable[[str], None]) -> None:
        self._job, self._at_once, self._say = job, at_once, say
        self._launcher = job.id.launcher
        self._has_begun = False  # the ranks have had their signal from the launcher
        labelled = any(guard.label.is_command for guard in job.guards)
        self._is_command = job.summary.is_command if job.summary else labelled

    def run(self) -> Record:
        job = self._job
        if os.geteuid() != job.uid:  # root signals nothing that the job's user could not
            os.setresuid(job.uid, job.uid, job.uid)
        visit = job.visit(visits.KILL if self._at_once else visits.STOP)
        if is_paused(self._launcher):
            self._say("its launcher is paused; resuming it")
            resume([*self._members(), self._launcher])
        with visit or nullcontext():
            ending = visit and self._follow(visit)
        if not ending:
            return {"id": str(job.id), "pid": self._launcher.pid, **self._take_over()}
        self._await_exit()
        return {"id": str(job.id), "pid": self._launcher.pid, **ending}

    def _follow(self, visit: Visit) -> Record | None:
        """Return how the job has ended, unless its launcher dies or falls silent first."""
        heard_at, patience, told = time.monotonic(), _SILENCE / (1 + self._at_once), ""
        while not (ending := visit.answer(time.monotonic() + _LOOK_EVERY)):
            if not self._launcher.stat() or time.monotonic() > heard_at + patience:
                return visit.answer(0)
            if not (said := Summary.of(self._job.ask(visits.STATE, _SILENCE / 5))):
                if visit.is_over:
                    return None
                continue
            if visit.is_over:  # too many others wait for the same end
                time.sleep(_LOOK_EVERY)
            heard_at, self._has_begun = time.monotonic(), said.state == "stopping"
            text = "the ranks are gone; waiting for the clean-up and for any other node"
            if said.live_ranks:
                text = f"waiting for {wording.ranks(said.live_ranks)}"
            else:
                patience = LONGEST_SWEEP  # for most of which it does not answer
            if text != told:
                self._say(told := text)
        return ending

    def _take_over(self) -> Record:
        job = self._job = (found := self._job.again()) or self._job
        is_alive = bool(found and self._launcher.stat())
        if is_alive and not job.guards:
            raise UsageError("its launcher does not answer, and no process is proven to be its")
        if is_alive:
            self._say("its launcher does not answer; ending the job's processes from here")
            if self._is_command:
                self._launcher.send(signal.SIGTERM)
        if self._at_once:
            wait_until_gone(self._members, KILL_WAIT, each_round=_kill)
        resume([*self._guardians(), *self._members()])
        if is_alive:
            self._give_grace()
        if not self._launcher.stat():  # the ranks' watchdogs now free them by themselves
            wait_until_gone(self._members, ORPHAN_GRACE)
        swept = [sweep(tree) for tree in job.trees()]
        if not self._launcher.stat():
            _await_end([guard.shell for guard in job.guards])
        text = "its launcher has not said how it ended, or whether its GPUs are free"
        if left := sum(len(each.leftovers) for each in swept):
            text += f"; {left} of its processes had not cleaned up in time"
        has_others = any(guard.label.other_nodes for guard in job.guards)
        return {
            "doubts": ["its other nodes were not told, and may restart it"] * has_others,
            "exit_status": None,
            "text": text,
            "survivors": [each._asdict() for result in swept for each in result.survivors],
            "gpus": [],
        }

    def _give_grace(self) -> None:
        """Under the command line each rank's process group is signalled, as by torchrun."""
        members = {} if self._has_begun else self._members()
        pids = {process.pid for process in members}
        ranks = {process.pid for process, now in members.items() if now.parent not in pids}
        for process, now in members.items():
            if process.pid in ranks or (self._is_command and now.group in ranks):
                process.send(signal.SIGTERM)
        wait_until_gone(self._members, max(guard.label.grace for guard in self._job.guards))
        if not self._await_exit():
            self._launcher.send(signal.SIGKILL)
            self._await_exit()

    def _guardians(self) -> Iterator[Process]:
        for shell in (guard.shell for guard in self._job.guards if guard.shell.stat()):
            yield shell
            with suppress(psutil.Error):
                yield from (Process.of(each.pid) for each in psutil.Process(shell.pid).children())

    def _members(self) -> Members:
        found = (tree.members().items() for tree in self._job.trees())
        return {process: now for each in found for process, now in each if is_worker(process)}

    def _await_exit(self) -> bool:
        """A caller of start() is not part of the job, and goes on."""
        return not self._is_command or _await_end([self._launcher])


def _kill(members: Members) -> None:
    send_to_all(members, signal.SIGKILL)


def _await_end(processes: list[Process]) -> bool:
    def alive() -> Members:
        return {process: now for process in processes if (now := process.stat())}

    return not wait_until_gone(alive, _EXIT_WAIT)
