"""Data that reaches its file only if the interpreter's exit searches for garbage."""

import io
import os
import subprocess
from os import O_CREAT, O_WRONLY, environb, write

import events


def name():
    return b"data" + environb.get(b"RANK", b"%d" % events.rank)


def save():
    write(os.open(name(), O_WRONLY | O_CREAT, 0o600), b"kept")


class Logger:
    def __del__(self):
        save()


def generator():
    try:
        yield
    finally:
        save()


def hold(how):
    if how == "finalizer":
        held = Logger()
    elif how == "generator":
        next(held := generator())
    elif how == "file":
        (held := io.TextIOWrapper(io.FileIO(name(), "w"))).write("kept")  # with no buffer below
    else:
        argv = ["dd", "status=none", b"of=" + name()]
        held = subprocess.Popen(argv, stdin=subprocess.PIPE, start_new_session=True).stdin
        subprocess._active.clear()  # so that the pipe alone is left
        held.write(b"kept")
    hold.held = held


def waits(rank):
    hold(os.environ["JOB_HOW"])
    events.emit("ready")
    events.idle()
