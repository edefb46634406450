"""Finds tensors without running any code of the script's."""

import gc
import sys
from collections.abc import Iterator
from types import FrameType, FunctionType, MethodType, ModuleType
from typing import Any

_SAVED_BY_NAME = (type, ModuleType, FunctionType, MethodType, FrameType)
_ATOMS = (int, float, str)


def within(root: Any) -> Iterator[Any]:
    """Each tensor and storage that an object holds, at any depth."""
    torch = sys.modules["torch"]
    kinds = torch.Tensor, torch.UntypedStorage
    array = getattr(sys.modules.get("numpy"), "ndarray", None)  # one may be a tensor's view
    level, seen = [root], {id(root)}
    while level:
        yield from (each for each in level if issubclass(type(each), kinds))
        # A subclass, such as DTensor, holds its data in other tensors. A plain one holds its grad.
        ends = torch.Tensor, torch.nn.Parameter
        holders = [each for each in level if type(each) not in ends]
        holders = [each for each in holders if not issubclass(type(each), _SAVED_BY_NAME)]
        inner = {id(each): each for each in gc.get_referents(*holders) if type(each) not in _ATOMS}
        inner |= {id(each.base): each.base for each in level if type(each) is array}
        level = [each for key, each in inner.items() if key not in seen]
        seen.update(inner)


def device(tensor: Any) -> Any:
    with sys.modules["torch"]._C.DisableTorchFunction():
        return tensor.device


def address(tensor: Any) -> int:
    """Of its storage, which its views and a state_dict's tensors share. 0 if it has none."""
    torch = sys.modules["torch"]
    with torch._C.DisableTorchFunction():
        try:
            storage = tensor.untyped_storage() if isinstance(tensor, torch.Tensor) else tensor
            return int(storage.data_ptr())
        except RuntimeError:  # it is sparse, or wraps others
            return 0


def version(tensor: Any) -> int:
    """It rises after each change in place. A tensor from inference mode has none."""
    with sys.modules["torch"]._C.DisableTorchFunction():
        return 0 if tensor.is_inference() else int(tensor._version)


def all_on_cpu() -> list[Any]:
    torch = sys.modules["torch"]
    plain = {id(torch.Tensor), id(torch.nn.Parameter)}  # a class may have no hash
    tensors = [each for each in gc.get_objects() if id(type(each)) in plain]
    return [each for each in tensors if each.is_cpu and address(each)]


def checksum(tensor: Any) -> tuple[int, list[int]]:
    """Of its whole storage, at the speed of memory."""
    torch = sys.modules["torch"]
    data = torch.empty(0, dtype=torch.uint8, device="cpu").set_(tensor.untyped_storage())
    whole = len(data) // 8 * 8
    return int(data[:whole].view(torch.int64).sum()), data[whole:].tolist()
