"""Where the ranks' output goes: --redirects, --tee and --local-ranks-filter.

A slow reader holds the ranks back, except in a stop, where what --tee cannot show is only logged. A
full disk ends a --tee log with a warning, while under --redirects the rank's own write fails.
"""

import os
import re
import select
import threading
import time
from contextlib import suppress
from string import Template
from typing import NamedTuple

from .._protocol.messages import Spec
from .._report import wording
from .._report.console import Console, Writer
from .._system.errors import UsageError
from .._system.threads import background
from .plan import Logs, Plan

_NAMES = {1: "stdout.log", 2: "stderr.log"}
_PROMPT_DELAY = 0.5  # an unfinished line is shown after this long
_LONGEST_LINE = 1 << 20
_LINE = re.compile(rb"[^\r\n]*(?:\r\n|\r|\n)")


def make_folder(plan: Plan, console: Console) -> str | None:
    """Make this run's folder, laid out as torchrun's, if it needs one."""
    logs, task = plan.logs, plan.cluster and plan.cluster.task
    if logs.folder == os.devnull or not (logs.folder or any(logs.redirects) or any(logs.tee)):
        return None
    import tempfile

    try:
        if logs.folder:
            os.makedirs(logs.folder, exist_ok=True)
        prefix = f"{plan.meeting.run_id}_{os.uname().nodename}_".replace("/", "_")
        prefix += f"task{task.number}_" if task else ""
        folder = tempfile.mkdtemp(prefix=prefix, dir=logs.folder or None)
    except OSError as error:
        where = logs.folder or "the temporary folder"
        raise UsageError(f"cannot write logs to {where}: {error.strerror}") from None
    if not logs.folder:
        console.say(f"logs are in {folder}")
    else:
        console.log = os.path.join(os.path.abspath(folder), "nccl_spawn.log")
        os.close(os.open(console.log, os.O_WRONLY | os.O_CREAT, 0o666))
    return os.path.abspath(folder)


class _Copy(NamedTuple):
    """The file of --duplicate-stdout-filters, which all ranks share."""

    path: str
    needles: list[bytes]

    def add(self, prefix: bytes, lines: list[bytes]) -> None:
        if found := [prefix + line for line in lines if any(n in line for n in self.needles)]:
            with suppress(OSError), open(self.path, "ab") as file:
                file.writelines(found)


class _Tee:
    """One stream of one rank, on its way to a file and to the terminal."""

    def __init__(self, log: int, writer: Writer, prefix: bytes, copy: "_Copy | None") -> None:
        self._copy = copy
        self.log: int | None = log
        self.writer = writer
        self._prefix = prefix
        self._line = b""  # unfinished
        self._shown = 0  # how much of it is on the terminal
        self._redrawing = False  # it follows a carriage return, as a progress bar does
        self.due: float | None = None

    def feed(self, data: bytes) -> None:
        data = self._line + data
        end = max(data.rfind(b"\n"), data.rfind(b"\r")) + 1
        if end:
            self._show(lines := _LINE.findall(data, 0, end))
            if self._copy:
                self._copy.add(self._prefix, lines)
            self._shown, self.due, self._redrawing = 0, None, data[end - 1 : end] == b"\r"
        self._line = data[end:]
        if len(self._line) > _LONGEST_LINE:
            self.finish_line()
        elif self._line and self._redrawing:
            self.show_unfinished()
        elif self._line and self.due is None:
            self.due = time.monotonic() + _PROMPT_DELAY

    def show_unfinished(self) -> None:
        self._show([self._line])
        self._shown, self.due = len(self._line), None

    def finish_line(self) -> None:
        if self._line or self.writer.open_line is self:
            self.feed(b"\n")

    def _show(self, lines: list[bytes]) -> None:
        parts = [line if line == b"\r" else self._prefix + line for line in lines]
        # If another rank broke in, the line starts again, so that it appears whole.
        if self.writer.open_line is self and (self._shown or lines[0] == b"\n"):
            parts[0] = lines[0][self._shown :]
        self.writer.write(b"".join(parts), self, ends_line=lines[-1].endswith(b"\n"))


class RankStreams:
    """The streams of one attempt's ranks."""

    def __init__(
        self, logs: Logs, folder: str | None, role: str, writers: tuple[Writer, Console]
    ) -> None:
        self._logs, self._folder, self._role = logs, folder, role
        self._writers = dict(zip((1, 2), writers, strict=True))
        self._console = writers[1]
        self._tees: dict[int, _Tee] = {}
        self._thread: threading.Thread | None = None
        self._ending = False
        self.stopping = False  # ranks must no longer wait for a stalled reader

    def path(self, local_rank: int, name: str) -> str | None:
        return self._folder and os.path.join(self._folder, str(local_rank), name)

    def open(self, spec: Spec, stream: int) -> int:
        """A descriptor for the rank's stdout (1) or stderr (2), for the caller to close."""
        index, logs = spec.local_rank, self._logs
        tee, path = logs.tee[index] & stream, self.path(index, _NAMES[stream])
        if path:
            os.makedirs(os.path.dirname(path), exist_ok=True)
        if not path or not (tee or logs.redirects[index] & stream):
            return os.dup(stream) if index in logs.shown else os.open(os.devnull, os.O_WRONLY)
        log = os.open(path, os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        if not tee or index not in logs.shown:
            return log
        prefix = Template(logs.prefix_template).safe_substitute(
            role_name=self._role,
            local_rank=logs.first + index,
            rank=spec.rank,
            hostname=os.uname().nodename,
        )
        read_end, write_end = os.pipe()
        os.set_blocking(read_end, False)
        copy = None
        if needles := logs.duplicated.get(stream):
            copy = _Copy(f"{self._folder}/filtered_{_NAMES[stream]}", needles)
            os.close(os.open(copy.path, os.O_WRONLY | os.O_CREAT, 0o666))
        self._tees[read_end] = _Tee(log, self._writers[stream], os.fsencode(prefix), copy)
        return write_end

    def add_to_log(self, local_rank: int, traceback: str) -> None:
        """Ranks leave their tracebacks to us, but their logs should be complete."""
        path = self.path(local_rank, _NAMES[2])
        if path and traceback and os.path.exists(path):
            with suppress(OSError), open(path, "a", errors="backslashreplace") as file:
                file.write(wording.inert(traceback))

    def start(self) -> None:
        if self._tees:
            self._thread = background("tee", self._pump)

    def close(self) -> None:
        """Call when the ranks are gone: takes what is still in the pipes."""
        self._ending = True
        if self._thread:
            self._thread.join()
        else:
            self._pump()

    def _pump(self) -> None:
        poll = select.poll()
        for fd in self._tees:
            poll.register(fd, select.POLLIN)
        last_rounds = 32  # a process that has left the job may go on writing for ever
        while self._tees and last_rounds:
            ending = self._ending
            last_rounds -= ending
            ready = [fd for fd, _ in poll.poll(0 if ending else 250)]
            # A slow reader holds the ranks back, as it would without us.
            flowing = [
                fd for fd in ready if ending or self.stopping or not self._tees[fd].writer.full
            ]
            if ready and not flowing:
                time.sleep(0.02)
            for fd in flowing:
                if not self._copy(fd):
                    poll.unregister(fd)
                    self._close(fd)
            now = time.monotonic()
            for tee in self._tees.values():
                if tee.due is not None and tee.due <= now and not tee.writer.full:
                    tee.show_unfinished()
        for fd in list(self._tees):
            self._close(fd)

    def _copy(self, fd: int) -> bool:
        tee, data = self._tees[fd], os.read(fd, 1 << 16)
        rest = data
        while rest and tee.log is not None:
            try:
                rest = rest[os.write(tee.log, rest) :]
            except OSError as error:
                self._console.say(
                    f"warning: a log in {self._folder} is cut short: {error.strerror}"
                )
                os.close(tee.log)
                tee.log = None
        if data and not (self.stopping and tee.writer.full):
            tee.feed(data)
        return bool(data)

    def _close(self, fd: int) -> None:
        tee = self._tees.pop(fd)
        tee.finish_line()
        for each in (fd, tee.log):
            if each is not None:
                with suppress(OSError):
                    os.close(each)
