"""Reads what a job has saved with torch.distributed.checkpoint."""

import warnings


def load(folder):
    """Each tensor as a list, by name. None if the checkpoint is not marked complete."""
    if not (folder / ".metadata").exists():
        return None
    import torch
    import torch.distributed.checkpoint as dcp

    reader = dcp.FileSystemReader(folder)
    listed = reader.read_metadata().state_dict_metadata
    state = {name: torch.empty(each.size) for name, each in listed.items()}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # that there is no process group
        dcp.load(state, storage_reader=reader)
    return {name: tensor.tolist() for name, tensor in state.items()}


def assert_complete(job, name="checkpoint"):
    """As saves.state() makes it."""
    assert load(job.folder / name) == {"w0": [7] * 9, "w1": [7] * 9}, job
