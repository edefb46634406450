"""Reads what a job has saved with torch.distributed.checkpoint."""

import json
import sys
import warnings
from pathlib import Path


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


def saved_by(job, name="checkpoint"):
    """As load(), in a process beside the job, which spares the test an import of torch."""
    reader = job.beside([sys.executable, __file__, str(job.folder / name)])
    try:
        assert reader.end() == 0, reader
    finally:
        reader.close()
    return json.loads(reader.out)


def assert_complete(job, name="checkpoint"):
    """As saves.state() makes it."""
    assert saved_by(job, name) == {"w0": [7] * 9, "w1": [7] * 9}, job


if __name__ == "__main__":
    print(json.dumps(load(Path(sys.argv[1]))))
