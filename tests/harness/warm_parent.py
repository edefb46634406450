"""Imports torch once for a whole run of the tests, and forks the keeper of each warm job.

    warm_parent.py LISTENER OWNER ROOM

The job's launcher, and each Python that it starts itself, is a fork too: see warm_python.py.
"""

import gc
import json
import os
import pkgutil
import select
import signal
import socket
import sys
from importlib import import_module

import keeper
import warm_python

# What most jobs would import. An optimizer or DDP brings in torch._dynamo.
TORCHS = ["", ".distributed.checkpoint", ".distributed.launcher.api", "._dynamo"]
# A launcher changes nothing in these, so the ranks that it forks find them as new.
OURS = ["_system", "_protocol", "_policy", "_report", "_rank"]


def import_all():
    for name in TORCHS:
        import_module(f"torch{name}")
    import_module("psutil")
    import_module("multiprocessing.resource_tracker")  # which an older torch does not
    for folder in OURS:
        package = import_module(f"nccl_spawn.{folder}")
        for module in pkgutil.walk_packages(package.__path__, f"{package.__name__}."):
            import_module(module.name)


def keep(connection):
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setsid()
    order, streams, _, _ = socket.recv_fds(connection, 1 << 20, 3)
    folder, cwd, argv, environment, has_terminal = json.loads(order)
    for number, fd in enumerate(streams):
        os.dup2(fd, number)
        os.close(fd)
    os.chdir(cwd)
    os.environ.update(environment)
    connection.send(b"%d" % os.getpid())

    def start(prepare, announce):
        return warm_python.start(argv, environment, prepare, announce, is_launcher=True)

    keeper.keep(folder, has_terminal, start)


def main():
    listener, owner = socket.socket(fileno=int(sys.argv[1])), os.pidfd_open(int(sys.argv[2]))
    del sys.path[0]
    with warm_python.warming_up():
        import_all()
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    while owner not in select.select([listener, owner], [], [])[0]:
        with listener.accept()[0] as connection:
            if os.fork() == 0:
                listener.close()
                keep(connection)
                os._exit(0)
    os._exit(0)


if __name__ == "__main__":
    main()
