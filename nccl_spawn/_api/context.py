"""What start(join=False) returns. Importing this imports torch."""

import os
import pickle
import tempfile
import weakref
from contextlib import suppress
from queue import SimpleQueue

from torch.multiprocessing import ProcessContext

from .._protocol import settings
from .function_job import FunctionJob


class Context(ProcessContext):  # type: ignore[misc]
    def __init__(self, job: FunctionJob) -> None:
        processes = job.spawner.processes
        stem = os.path.join(tempfile.gettempdir(), f"pytorch-errorfile-{os.urandom(8).hex()}")
        files = [f"{stem}-{index}.pickle" for index in range(len(processes))]
        super().__init__(processes, files)
        self.error_files = files
        # What an older torch has instead of the files.
        self.error_queues: list[SimpleQueue[str]] = [SimpleQueue() for _ in processes]
        self._job = job

    def join(self, timeout: float | None = None, grace_period: float | None = None) -> bool:
        """Wait until a rank ends or `timeout` passes. Return whether all have been joined.

        After a failure, give the others `grace_period` to end, stop them, and raise.
        """
        if not self.sentinels:
            return True
        if grace_period is not None:
            grace_period = settings.seconds("grace_period", grace_period)
        job = self._job
        job.join(len(self.processes) - len(self.sentinels), timeout, grace_period)
        if job.outcome is None:
            ranks = job.state.ranks
            ended = [key for key, index in self.sentinels.items() if not ranks[index].alive]
            # The last stays until the sweep is done, so that True always means a clean end.
            for sentinel in ended[: len(self.sentinels) - 1]:
                del self.sentinels[sentinel]
            return False
        self.sentinels.clear()
        for rank in job.outcome.ranks:
            if rank.traceback:
                self._write_error_file(self.error_files[rank.rank], rank.traceback)
                self.error_queues[rank.rank].put(rank.traceback)
        job.raise_unless_success()
        return True

    def _write_error_file(self, path: str, traceback: str) -> None:
        with suppress(OSError), open(path, "xb") as file:
            weakref.finalize(self, _remove, path)
            pickle.dump(traceback, file)


def _remove(path: str) -> None:
    with suppress(OSError):
        os.unlink(path)
