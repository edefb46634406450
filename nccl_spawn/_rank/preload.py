"""The process behind --preload: imports the modules once, then forks each rank."""

import gc
import os
import sys
from typing import Any

from .._protocol.channel import Channel
from .._protocol.messages import Forked, RankFds, Script, Spec
from .._protocol.settings import ROOM
from .._system.lifeline import Lifeline
from .._system.titles import set_title
from . import preloading, script
from .patches import listed_environment, random_seeds, read_files


def main() -> None:
    channel = Channel(int(sys.argv[1]))
    order: Any = next(channel.receive(), None)
    supervisor, command, program, modules = order
    if not supervisor.stat():
        os._exit(1)
    set_title("preload", command)
    del os.environ[ROOM[0]]
    script.prepare_path(program)
    sys.argv = list(program.argv)
    refusal = preloading.import_all(modules) or preloading.why_fork_is_unsafe()
    channel.send(Forked(refusal=refusal, files=preloading.loaded_files()))
    # Else each rank's collector touches, and so copies, the pages of every imported object.
    gc.freeze()
    lifeline = Lifeline(supervisor, channel.fd)
    while not refusal and not channel.ended and lifeline.wait():
        for spec in channel.receive():
            assert isinstance(spec, Spec)
            fds, channel.received_fds = channel.received_fds, []
            if _fork_orphan(channel, spec):
                channel.close()
                lifeline.close()
                _become_rank(spec, program, fds)
            for fd in fds:
                os.close(fd)
    os._exit(0)  # the modules' exit handlers belong to the ranks


def _fork_orphan(channel: Channel, spec: Spec) -> bool:
    """Fork twice, so that the supervisor, a subreaper, becomes the parent. True in the rank."""
    read_end, write_end = os.pipe()
    try:
        if (middle := os.fork()) == 0:
            try:
                if os.fork() == 0:
                    os.setsid()
                    spec.marker.apply()
                    os.write(write_end, str(os.getpid()).encode())
                    return True
            except OSError as error:
                os.write(write_end, str(error).encode())
            os._exit(0)
        os.waitpid(middle, 0)
        os.close(write_end)
        write_end = -1
        answer = os.read(read_end, 1000).decode() or "the new rank died at once"
    except OSError as error:
        answer = str(error)
    finally:
        os.close(read_end)
        if write_end >= 0:
            os.close(write_end)
    channel.send(Forked(int(answer)) if answer.isdigit() else Forked(refusal=answer))
    return False


def _become_rank(spec: Spec, program: Script, fds: list[int]) -> None:
    *own, stdin, stdout, stderr = fds
    for number, fd in enumerate((stdin, stdout, stderr)):
        os.dup2(fd, number)
        os.close(fd)
    random_seeds.renew()
    read_files.reopen()
    listed_environment.install(spec.environment)
    script.run(spec, program, RankFds(*own), add_path=False)
