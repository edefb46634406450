"""Words for what goes wrong in the supervisor itself."""

import errno
import os

from .._system.errors import LaunchError
from . import wording

_ADVICE = {
    errno.EMFILE: "Raise `ulimit -n`, or start fewer ranks.",
    errno.EAGAIN: "Raise `ulimit -u` or the container's limit on pids.",
}


def explain_launch(error: BaseException, launched: int, nprocs: int) -> BaseException:
    """A refusal by the system as a LaunchError that says what to do. Anything else as it is."""
    number = errno.EAGAIN if "start new thread" in str(error) else getattr(error, "errno", None)
    if not number:
        return error
    done = f"{launched} of {nprocs} ranks"
    text = f"the launch failed after {done}: {error}. {_ADVICE.get(number, '')}"
    explained = LaunchError(text.strip())
    explained.__cause__ = error
    return explained


def describe(error: BaseException | None) -> str:
    """One line, with where it was raised. It opens no file, since that may be what fails."""
    text, traceback = f"{type(error).__name__}: {error}", error and error.__traceback__
    while traceback and traceback.tb_next:
        traceback = traceback.tb_next
    if traceback:
        file = os.path.basename(traceback.tb_frame.f_code.co_filename)
        text += f" ({file}:{traceback.tb_lineno})"
    return wording.printable(text)
