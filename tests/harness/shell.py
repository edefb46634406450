"""An interactive shell in a real terminal."""

import os
import pty
import shlex
from contextlib import suppress

import psutil

from .waiting import STOPPING, is_alive, until


class Terminal:
    def __init__(self, spawn, **env):
        self.fd, inside = pty.openpty()
        os.set_blocking(self.fd, False)
        env = {"TERM": "xterm", "HISTFILE": "", "NO_COLOR": None, **env}
        self.job = spawn(["bash", "--norc", "--noediting", "-i"], terminal=inside, env=env)
        os.close(inside)
        self.screen = self.unread = ""

    def type(self, keys):
        os.write(self.fd, keys.encode())

    def run(self, argv, suffix=""):
        self.type(shlex.join(map(str, argv)) + suffix + "\n")

    def expect(self, text, seconds=60):
        def appeared():
            with suppress(BlockingIOError):
                new = os.read(self.fd, 65536).decode(errors="replace")
                self.screen, self.unread = self.screen + new, self.unread + new
            return text in self.unread

        until(appeared, lambda: f"{text!r} on\n{self.screen}", seconds)
        self.unread = self.unread.partition(text)[2]

    def expect_status(self, status, seconds=STOPPING):
        shell = psutil.Process(self.job.pid)
        until(lambda: not any(map(is_alive, shell.children())), lambda: self.job, seconds)
        self.type("echo status=$?\n")
        self.expect(f"status={status}\r")

    def close(self):
        fd, self.fd = self.fd, None
        if fd is not None:
            os.close(fd)
