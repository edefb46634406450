"""Notes when a CUDA graph is being captured or replayed, and which graphs hold a collective."""

from functools import wraps
from typing import Any

from .. import communicators, gpu_work, ledger

MODULE = "torch.cuda.graphs"


def install(module: Any) -> None:
    kind = module.CUDAGraph
    begin, end, replay = kind.capture_begin, kind.capture_end, kind.replay
    if hasattr(begin, "__wrapped__"):
        return
    before: dict[int, list[int]] = {}

    @wraps(begin)
    def capture_begin(graph: Any, *args: Any, **kwargs: Any) -> Any:
        before[id(graph)] = _counts()
        try:
            gpu_work.before_capture(graph)
            return begin(graph, *args, **kwargs)
        except BaseException:
            gpu_work.after_capture(graph, has_collective=False)
            raise

    @wraps(end)
    def capture_end(graph: Any, *args: Any, **kwargs: Any) -> Any:
        try:
            return end(graph, *args, **kwargs)
        finally:
            gpu_work.after_capture(graph, before.pop(id(graph), None) != _counts())

    @wraps(replay)
    def count_and_replay(graph: Any) -> Any:
        ledger.replays += 1
        return replay(graph)

    kind.capture_begin, kind.capture_end, kind.replay = capture_begin, capture_end, count_and_replay


def _counts() -> list[int]:
    return list(map(communicators.count, communicators.live_nccl()))
