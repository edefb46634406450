"""Starts a job's keeper as a fork of a process that has torch loaded: see warm_parent.py."""

import fcntl
import json
import os
import select
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from .commands import TORCHRUN
from .waiting import STARTUP

# These take effect as Python starts or as torch is loaded. LD_PRELOAD has a parent of its own.
_TOO_EARLY = ["LD_LIBRARY_PATH", "TORCH_DISTRIBUTED_DEBUG"]


class WarmParents:
    def __init__(self, folder, owner):
        """All who give this folder share its parents, which end with the process `owner`."""
        self._folder, self._owner = os.open(folder, os.O_PATH), owner

    def can_start(self, argv, environment):
        is_usual = all(environment.get(name) == os.environ.get(name) for name in _TOO_EARLY)
        # torchrun starts CUDA, which its forks then cannot use.
        is_usual &= not (TORCHRUN[-1] in argv and environment.get("LD_PRELOAD"))
        return argv[0] == sys.executable and is_usual

    def start(self, folder, cwd, argv, environment, has_terminal, streams):
        connection = self._connect(environment.get("LD_PRELOAD", ""))
        order = json.dumps([str(folder), str(cwd), argv, environment, has_terminal]).encode()
        fds = [each if isinstance(each, int) else each.fileno() for each in streams.values()]
        socket.send_fds(connection, [order], fds)
        return _Keeper(connection)

    def _connect(self, preloaded):
        # A socket's path must be short.
        address = f"/proc/self/fd/{self._folder}/warm-{Path(preloaded).name}"
        with open(f"{address}.lock", "w") as lock, suppress(OSError), _socket() as listener:
            fcntl.flock(lock, fcntl.LOCK_EX)
            listener.bind(address)  # which succeeds only for the first to try
            listener.listen(256)
            self._start_parent(listener.fileno(), preloaded)
        connection = _socket()
        assert connection.connect_ex(address) == 0, "the warm parent has died: see the first error"
        return connection

    def _start_parent(self, fd, preloaded):
        room = " " * 2000  # for the command lines of its forks
        argv = [sys.executable, Path(__file__).with_name("warm_parent.py"), fd, self._owner, room]
        environment = {**os.environ, "OMP_NUM_THREADS": "1", "LD_PRELOAD": preloaded}
        options = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}
        subprocess.run(["setsid", "-f", *map(str, argv)], env=environment, pass_fds=[fd], **options)


def _socket():
    return socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)


class _Keeper:
    """As much of Popen as a Job uses. The keeper holds the connection until it exits."""

    def __init__(self, connection):
        connection.settimeout(STARTUP)
        self._connection, self.pid = connection, int(connection.recv(20))

    def poll(self):
        with suppress(subprocess.TimeoutExpired):
            return self.wait(0)

    def wait(self, seconds):
        if self._connection.fileno() >= 0:
            if not select.select([self._connection], [], [], seconds)[0]:
                raise subprocess.TimeoutExpired("the keeper", seconds)
            self._connection.close()
        return 0
