"""Pickles a rank's result or exception for the caller."""

import copyreg
import io
import pickle
import sys
from typing import Any

from .._protocol.by_value import ValuePickler, is_definition, is_in_main, reduce_tensor


class _Outliving(ValuePickler):
    """Copies tensors, to the CPU: they outlive the rank, and the caller needs no CUDA context."""

    def __init__(self, file: io.BytesIO, reads_gpu: bool) -> None:
        super().__init__(file)
        self._reads_gpu = reads_gpu
        self._tensor: Any = getattr(sys.modules.get("torch"), "Tensor", ())

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, self._tensor) and value.device.type not in ("cpu", "meta"):
            if not self._reads_gpu:
                raise pickle.PicklingError("it holds a tensor of the GPU")
            copy = value.detach().cpu().requires_grad_(value.requires_grad)
            if isinstance(value, sys.modules["torch"].nn.Parameter):
                copy = type(value)(copy, value.requires_grad)
            return reduce_tensor(copy, pickle.HIGHEST_PROTOCOL)
        if type(value) is self._tensor:
            return reduce_tensor(value, pickle.HIGHEST_PROTOCOL)
        if is_definition(value) and is_in_main(value):
            return NotImplemented  # the caller has it, and a copy would replace its methods
        if isinstance(value, BaseException) and _has_own_arguments(type(value)):
            return copyreg.__newobj__, (type(value), *value.args), vars(value)  # type: ignore[attr-defined]
        return super().reducer_override(value)


def _has_own_arguments(kind: type[BaseException]) -> bool:
    """pickle would call its `__init__` with the message, which is not what that takes."""
    is_plain = kind.__reduce__ is BaseException.__reduce__
    is_plain &= kind.__reduce_ex__ is BaseException.__reduce_ex__
    built_in = [each.__module__ for each in kind.__mro__].index("builtins")
    return is_plain and any("__init__" in vars(each) for each in kind.__mro__[:built_in])


def pickled(value: object, reads_gpu: bool = True) -> bytes:
    _Outliving(file := io.BytesIO(), reads_gpu).dump(value)
    return file.getvalue()
