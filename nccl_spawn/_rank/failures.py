"""Describes an exception for the supervisor."""

import re
from collections.abc import Iterator

from .._protocol.frames import is_ours, module_of, where
from .._protocol.messages import Failure, Frame
from .._protocol.sightings import Handled
from .._system.pristine import time
from .waits import calls

# Older versions of torch, and Gloo in all of them, raise a plain RuntimeError.
_OF_A_BACKEND = r"gloo/transport|Gloo connectFullMesh|ncclRemoteError"
_OF_A_BACKEND += r"|NCCL (error|communicator was aborted)"
_OF_ANY_SOCKET = r"Connection (closed|reset) by peer|Socket closed|Broken pipe"
_COMMUNICATION_TYPES = {"DistBackendError", "DistNetworkError", "DistStoreError", "SpoiledRead"}


def chain(error: BaseException | None) -> Iterator[BaseException]:
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        yield error
        error = error.__cause__ or error.__context__


def is_communication(error: BaseException | None) -> bool:
    """Whether the first error of the chain came from a backend or a store."""
    if error is None:
        return False
    *_, first = chain(error)
    return is_from_backend(first)


def has_lost_contact(error: BaseException | None) -> bool:
    return any(map(is_from_backend, chain(error)))


def is_from_backend(error: BaseException) -> bool:
    if type(error).__name__ in _COMMUNICATION_TYPES:
        return True
    text = str(error)[:2000] if type(error) is RuntimeError else ""
    is_a_sockets = re.search(_OF_ANY_SOCKET, text) and _is_torchs(error)
    return bool(is_a_sockets or re.search(_OF_A_BACKEND, text))


def _is_torchs(error: BaseException) -> bool:
    step = error.__traceback__
    while step and step.tb_next:
        step = step.tb_next
    if step is None:
        return False
    return step.tb_frame.f_code in calls.codes or module_of(step.tb_frame).startswith("torch.")


def is_nccl_abort(error: BaseException | None) -> bool:
    return any(type(each).__name__ == "DistBackendError" for each in chain(error))


def exit_code(error: BaseException) -> int:
    if isinstance(error, SystemExit) and isinstance(error.code, int | None):
        return (error.code or 0) & 0xFF
    return 1


def is_failure(error: BaseException | None) -> bool:
    if error is None or isinstance(error, KeyboardInterrupt | GeneratorExit):
        return False
    return exit_code(error) != 0


def stuck_behind(error: BaseException | None) -> Handled | None:
    """The script's own error, if this is one or came while it was being handled."""
    for each in chain(error):
        if isinstance(each, Exception) and not (
            is_from_backend(each) or type(each) is StopIteration
        ):
            failure = describe(each)
            return Handled(failure.summary, failure.traceback)
    return None


def drop_our_frames(error: BaseException) -> None:
    """Those that started the script. Under `python script.py` there would be none."""
    frames = error.__traceback__
    while frames and (is_ours(file := frames.tb_frame.f_code.co_filename) or "runpy" in file):
        frames = frames.tb_next
    error.__traceback__ = frames


def describe(error: BaseException) -> Failure:
    now, code = time.monotonic(), exit_code(error)
    is_exit = isinstance(error, SystemExit)
    if is_exit:  # as after `except Exception: print_exc(); sys.exit(1)`
        behind = error.__cause__ if error.__suppress_context__ else error.__context__
        if not isinstance(behind, Exception):
            return Failure(now, code, f"exit code {code}", "", is_communication(error.__context__))
        error = behind
    import traceback

    details = traceback.TracebackException.from_exception(error)
    link: traceback.TracebackException | None = details
    while link:
        link.stack[:] = [each for each in link.stack if each.filename not in calls.files]
        while link is not details and link.stack and is_ours(link.stack[-1].filename):
            link.stack.pop()  # our signal handler
        link = link.__cause__ or link.__context__
    lines = [line for line in details.format_exception_only() if not line.startswith(" ")]
    summary = lines[0][:300].partition("\n")[0] if lines else type(error).__name__
    failure = Failure(now, code, summary, "".join(details.format()), is_communication(error))
    frames = tuple(Frame(each.filename, each.lineno or 0, each.name) for each in details.stack)
    failure = failure._replace(where=where(frames))
    return failure._replace(exited=True, frames=frames) if is_exit else failure
