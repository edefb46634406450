"""The places from which a group's operations are called, through helper functions too.

They form a tree, from the innermost frame outwards. So a call that has been made before costs one
look-up for each frame, and stores nothing.
"""

from types import CodeType, FrameType

from ..._protocol import frames
from ..._protocol.messages import Frame

_OWN_FRAMES, _DEEPEST = 3, 12
_MOST = 4096  # frames, for one group
_FSDP = ("/torch/distributed/fsdp/", "/torch/distributed/_composable/fsdp/")


class Site:
    __slots__ = ("callers", "calls", "code", "first", "name", "other", "stack")

    def __init__(self, code: CodeType | None = None, stack: tuple[Frame, ...] = ()) -> None:
        self.code, self.stack = code, stack  # outermost first
        self.callers: dict[int, Site] | None = {}  # by their offset. None: we look no further
        self.other: Site | None = None  # at the same offset of other code
        self.name, self.first, self.calls = "", 0, 0  # of its collectives
        own = sum(map(frames.is_own, stack))
        is_launchers = own and frames.is_ours(stack[0].file)
        if own == _OWN_FRAMES or len(stack) == _DEEPEST or is_launchers or self.is_fsdps:
            self.callers = None

    @property
    def is_fsdps(self) -> bool:
        return any(part in frame.file for frame in self.stack[:1] for part in _FSDP)

    @property
    def where(self) -> str:
        """The script's line, if that is near enough to be known."""
        return frames.where(list(filter(frames.is_own, self.stack)))

    @property
    def places(self) -> tuple[str, ...]:
        """The same with its callers; or else the library's lines."""
        inside_out = self.stack[::-1]
        theirs = [f for f in inside_out if frames.is_library(f.file) and "c10d" not in f.file]
        theirs = [each for each in theirs if not frames.is_ours(each.file)]
        return tuple(map(frames.place, list(filter(frames.is_own, inside_out)) or theirs[::3]))


class Sites:
    def __init__(self) -> None:
        self._root = Site()
        self.all: list[Site] = []

    def find(self, frame: FrameType | None) -> Site:
        site, callers = self._root, self._root.callers
        while callers is not None and frame is not None:
            found = callers.get(frame.f_lasti)
            while found is not None and found.code is not frame.f_code:
                found = found.other
            site = found or self._add(site, callers, frame)
            if (callers := site.callers) is not None:
                frame = frame.f_back
        return site

    def _add(self, callee: Site, callers: dict[int, Site], frame: FrameType) -> Site:
        if len(self.all) == _MOST:
            return _UNKNOWN
        site = Site(frame.f_code, (frames.frame_of(frame), *callee.stack))
        site.other, callers[frame.f_lasti] = callers.get(frame.f_lasti), site
        self.all.append(site)
        return site


_UNKNOWN = Site()
_UNKNOWN.callers = None
