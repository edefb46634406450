"""Exception classes."""


class LeakError(RuntimeError):
    """A process of the job was still alive after SIGKILL, and may hold a GPU."""

    __module__ = "nccl_spawn"


class UsageError(ValueError):
    """Bad input, found before any rank starts."""


class LaunchError(RuntimeError):
    """The job could not be started."""
