"""The functions that write checkpoints. A stop does not cut them short."""

from collections.abc import Collection, Iterable, Mapping

from .messages import Frame

DCP = "torch.distributed.checkpoint.state_dict_saver"
_Paths = Mapping[str, str | None]
_NUMPY = {"save": "file", "savez": "file", "savez_compressed": "file", "savetxt": "fname"}
_SAFETENSORS = {"save_file": "filename", "save": None}

# By module and function: the parameter that may be the path of the one file that it writes.
OF_FILES: dict[str, _Paths] = {
    "torch.serialization": {"save": "f"},
    "safetensors.torch": _SAFETENSORS,
    "safetensors.numpy": _SAFETENSORS,
    "numpy.lib._npyio_impl": _NUMPY,
    "numpy.lib.npyio": _NUMPY,  # before NumPy 2
}
WRITERS: dict[str, Collection[str]] = {
    **OF_FILES,
    DCP: ["_save_state_dict"],  # below save and async_save, from torch 2.2
    "nccl_spawn._rank.patches.checkpoint_save": ["hand_over"],
    # Each of these writes several files that belong together.
    "transformers.modeling_utils": ["save_pretrained"],
    "transformers.trainer": ["_save_checkpoint"],
    "accelerate.accelerator": ["save_state"],
}


def is_in_a_save(stack: Iterable[Frame]) -> bool:
    return any(
        frame.function in functions and frame.file.endswith(f"/{module.replace('.', '/')}.py")
        for frame in stack
        for module, functions in WRITERS.items()
    )
