"""Where the main thread is handling the exception in flight."""

import sys
from functools import lru_cache
from types import FrameType

from ..._protocol.frames import module_of, outwards
from .. import failures


def is_inside_torch(error: BaseException | None) -> bool:
    """Whether the error has yet to reach the script."""
    frame = _handler(error)
    return bool(frame and module_of(frame).startswith("torch."))


def is_in_except_clause(error: BaseException | None) -> bool:
    """As against a `finally` or the exit of a `with`. Only the source tells them apart."""
    if (frame := _handler(error)) is None:
        return False
    return any(frame.f_lineno in lines for lines in _except_clauses(frame.f_code.co_filename))


@lru_cache
def _except_clauses(file: str) -> list[range]:
    import ast
    import linecache

    try:
        tree = ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):  # the file has changed since
        return []
    clauses = (node for node in ast.walk(tree) if isinstance(node, ast.ExceptHandler))
    return [range(each.lineno, (each.end_lineno or 0) + 1) for each in clauses]


def _handler(error: BaseException | None) -> FrameType | None:
    """The outermost, since what a clean-up calls may raise and catch errors of its own."""
    handlers = {each.__traceback__.tb_frame for each in failures.chain(error) if each.__traceback__}
    found = [frame for frame in outwards(sys._getframe(1)) if frame in handlers]
    return found[-1] if found else None
