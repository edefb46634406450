"""Knows which tensors may hold wrong values, and refuses to save those.

CPU tensors that a waiting copy may fill are found afterwards: by their version, or if they are
pinned by a checksum.
"""

import sys
from collections import Counter
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

from ..._protocol.frames import module_of
from ..._system.pristine import thread
from .. import failures
from ..groups import communicators, gpu_work
from . import tensors
from .in_progress import InProgress, has_returned

_ABORTED = "NCCL was aborted under this rank's work, so its GPU tensors may hold wrong values"
_COPIED = "a tensor was being copied from the GPU when NCCL was aborted, and may hold wrong values"
_HALF_UPDATED = "optimizer.step() could not end, so these tensors are of two steps"
_ZERO = "torch.distributed.optim.zero_redundancy_optimizer"
_QUEUED_COPIES = 10.0  # seconds that they get to land, once the abort has let them
_refusals: Counter[int] = Counter()  # by thread


class Refused(RuntimeError):
    def __init__(self, text: str) -> None:
        super().__init__(text)
        _refusals[thread.get_ident()] += 1


class SpoiledRead(Refused):
    """Like an error of the backend's, it is the echo of whatever has led to the abort."""

    def __init__(self, text: str = f"not read: {_ABORTED}") -> None:
        super().__init__(text)


def refusals() -> int:
    """How many this thread has met."""
    return _refusals[thread.get_ident()]


class _Suspect(NamedTuple):
    tensor: Any  # held, so that its address is not reused
    is_wrong: Callable[[], bool]
    why: str


_suspects: dict[int, list[_Suspect]] = {}  # by the address of their storage


def _suspect(tensor: Any, is_wrong: Callable[[], bool], why: str) -> None:
    if at := tensors.address(tensor):
        _suspects.setdefault(at, []).append(_Suspect(tensor, is_wrong, why))


def _changes(measure: Callable[[Any], object], tensor: Any) -> Callable[[], bool]:
    before = measure(tensor)
    return lambda: measure(tensor) != before


def before_abort(is_copying_in_place: bool) -> None:
    """A copy that waits behind the stuck work will fill a CPU tensor with garbage. Which one shows
    only afterwards: a blocked copy raises its version, and a queued one changes pinned memory."""
    summed = set()
    for each in tensors.all_on_cpu():
        if is_copying_in_place:
            _suspect(each, _changes(tensors.version, each), _COPIED)
        if each.is_pinned() and tensors.address(each) not in summed:
            summed.add(tensors.address(each))
            _suspect(each, _changes(tensors.checksum, each), _COPIED)


class WatchedUpdate:
    """Unless it returns, its tensors are wrong once one has changed. It may not have begun."""

    def __init__(self, update: InProgress) -> None:
        self.frame: FrameType | None = update.frame
        held = _tensors_of(update.optimizer)
        self._changes = [_changes(tensors.version, each) for each in held]
        for each in held:
            _suspect(each, self._is_half_done, _HALF_UPDATED)

    def on_left(self) -> None:
        """The frame would keep all its callers' objects alive, and their files open."""
        if self._has_returned():
            self._changes = []
        self.frame = None

    def _has_returned(self) -> bool:
        return (frame := self.frame) is not None and has_returned(frame)

    def _is_half_done(self) -> bool:
        return not self._has_returned() and any(changed() for changed in self._changes)


def _tensors_of(optimizer: Any) -> list[Any]:
    parts = vars(optimizer).get("param_groups"), vars(optimizer).get("state")
    return [each for each in tensors.within(parts) if hasattr(each, "is_inference")]


def _note_unshared_update() -> None:
    """ZeRO updates its own part and then fetches the others', which fails if a peer has gone."""
    from traceback import walk_tb

    errors = failures.chain(sys.exc_info()[1])
    for frame, _ in (step for error in errors for step in walk_tb(error.__traceback__)):
        if (module_of(frame), frame.f_code.co_name) == (_ZERO, "_sync_params"):
            for each in _tensors_of(frame.f_locals["self"]):
                _suspect(each, partial(bool, True), _HALF_UPDATED)


def forget() -> None:
    _suspects.clear()


def check(state: object, after_waiting: Callable[[], None]) -> None:
    """Call before a file is opened for `state`. Raises if that may hold wrong values.

    First it waits for the GPU, as the copy would, but with the old file still whole and without
    the GIL, which torch.save's copy holds.
    """
    if _ZERO in sys.modules and sys.exc_info()[1]:
        _note_unshared_update()
    torch = sys.modules.get("torch")
    may_be_stuck = torch and communicators.has_nccl(communicators.groups())
    if torch is None or not (may_be_stuck or communicators.spoiled or _suspects):
        return
    found = list(tensors.within(state))
    gpus = {each for each in map(tensors.device, found) if each.type == "cuda"}
    if gpus and not communicators.spoiled:
        for each in gpus:
            torch.cuda.current_stream(each).synchronize()
        after_waiting()
    if gpus and communicators.spoiled:
        raise Refused(f"not saved: {_ABORTED}")
    suspects = [s for at in set(map(tensors.address, found)) for s in _suspects.get(at, ())]
    if suspects and communicators.spoiled:
        gpu_work.is_busy(_QUEUED_COPIES)
    for is_wrong, why in {each.is_wrong: each.why for each in suspects}.items():
        if is_wrong():
            raise Refused(f"not saved: {why}")
