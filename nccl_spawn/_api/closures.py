"""Pickles run()'s function by value. Tensors that it captures are copied; arguments are shared."""

import ctypes
import io
import linecache
import operator
import os
import sys
from collections import ChainMap
from collections.abc import Callable
from multiprocessing import reduction
from types import CodeType
from typing import Any, ClassVar

from .._protocol.by_value import ValuePickler, is_definition, is_in_main, reduce_tensor
from .._protocol.pickled_calls import Deferred, by_name


class _Late:
    """Does its work when the pickler gets to it, and unpickles as the result."""

    def __init__(self, work: Callable[[], object]) -> None:
        self._work = work

    def __reduce__(self) -> Any:
        return operator.getitem, ((self._work(),), 0)


class ClosurePickler(ValuePickler):
    dispatch_table: ClassVar[Any] = ChainMap(
        reduction.ForkingPickler._extra_reducers,  # type: ignore[attr-defined]
        ValuePickler.dispatch_table,
    )

    def __init__(self, file: io.BytesIO) -> None:
        super().__init__(file)
        self._torch: Any = sys.modules.get("torch")
        self._depth = 0  # of functions and classes around what is being pickled
        self._definitions: list[object] = []
        self._files: set[str] = set()
        self._copies: dict[int, tuple[object, Deferred]] = {}

    def dump_call(self, function: object, arguments: object) -> None:
        """The arguments go first, so that a tensor which is also captured is shared as they are."""
        context = _Late(lambda: (self._definitions[:], self._sources()))
        self.dump(
            Deferred(by_name("_rank.captured.arrive"), arguments, self._captured(function), context)
        )

    def _captured(self, value: object) -> Deferred:
        def go(step: int) -> None:
            self._depth += step

        return Deferred(operator.getitem, (_Late(lambda: go(1)), value, _Late(lambda: go(-1))), 1)

    def _sources(self) -> dict[str, list[str]]:
        """Those of a notebook's cells."""
        return {name: linecache.getlines(name) for name in self._files if not os.path.isfile(name)}

    def reducer_override(self, value: Any) -> Any:
        if type(value) is CodeType:
            self._files.add(value.co_filename)
        if self._depth and self._torch:
            if type(value) in (self._torch.Tensor, self._torch.nn.Parameter):
                return reduce_tensor(value, self.proto)
            if type(value) is self._torch.UntypedStorage and (
                value.device.type != "cpu" or not value.is_shared()
            ):
                return operator.getitem, ((self._copy(value),), 0)
        reduced = super().reducer_override(value)
        if is_definition(value) and reduced is not NotImplemented and len(reduced) > 2:
            self._definitions += [value] * is_in_main(value)
            return (*reduced[:2], self._captured(reduced[2]), *reduced[3:])
        return reduced

    def _copy(self, storage: Any) -> Deferred:
        """One for all views of it. It is kept, so that its address is not reused."""
        if storage._cdata not in self._copies:
            on_cpu = storage.cpu()
            data = bytes((ctypes.c_char * on_cpu.nbytes()).from_address(on_cpu.data_ptr()))
            copy = Deferred(by_name("_rank.captured.storage_of"), data, str(storage.device))
            self._copies[storage._cdata] = storage, copy
        return self._copies[storage._cdata][1]
