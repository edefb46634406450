"""A model with a real optimizer, and the files that each writer makes of it."""

import os
import time
from collections import defaultdict
from functools import cache

import numpy as np
import safetensors.torch
import torch

LAYERS = 40
ENDINGS = {"torch": ".pt", "safetensors": ".safetensors", "savez": ".npz", "np.save": ".npy"}
OPTIMIZERS = {
    "Adam": (torch.optim.Adam, {}, "exp_avg"),
    "SGD": (torch.optim.SGD, {"momentum": 0.5}, "momentum_buffer"),
}


class SlowState(defaultdict):
    """So that much of a step's time is spent in the middle of its update."""

    def __getitem__(self, key):
        time.sleep(0.001)
        return super().__getitem__(key)


class SlowRow:
    """And much of the rest in the middle of a save."""

    def __init__(self, row):
        self.row = row

    def __reduce__(self):
        time.sleep(0.1)
        return torch.tensor, (self.row.tolist(),)

    def __array__(self, *args, **kwargs):
        time.sleep(0.1)
        return self.row.numpy()


class Model:
    def __init__(self, optimizer, layers=LAYERS):
        kind, options, self._moment = OPTIMIZERS[optimizer]
        self._weights = [torch.nn.Parameter(torch.zeros(4)) for _ in range(layers)]
        self.optimizer = kind([{"params": [each]} for each in self._weights], lr=0.01, **options)
        self.optimizer.state = (SlowState if layers > 1 else defaultdict)(dict)

    def update(self, gradient):
        for each in self._weights:
            each.grad = gradient.clone()
        self.optimizer.step()

    def rows(self):
        moments = (self.optimizer.state.get(each)[self._moment] for each in self._weights)
        return [*(each.detach() for each in self._weights), *moments]


def write(writer, rows, name, by_rename):
    """`rows` may have a tensor that is on the GPU, but not as the last."""
    path = name + ENDINGS[writer]
    first = f"new-{path}" if by_rename else path
    if writer == "safetensors":
        safetensors.torch.save_file({f"{i:03}": row for i, row in enumerate(rows)}, first)
    elif writer == "torch":
        torch.save([*rows[:-1], SlowRow(rows[-1])], first)
    else:
        arrays = [*(row.cpu().numpy() for row in rows[:-1]), SlowRow(rows[-1])]
        np.savez(first, *arrays) if writer == "savez" else np.save(first, arrays)
    os.replace(first, path)


def read(writer, path):
    if writer == "safetensors":
        rows = [row for _, row in sorted(safetensors.torch.load_file(path).items())]
    elif writer == "torch":
        rows = torch.load(path, "cpu", weights_only=False)
    else:
        rows = np.load(path).values() if writer == "savez" else np.load(path)
    return [row.tolist() for row in rows]


@cache
def right_rows(optimizer, total):
    """After each of many steps, if the gradient at step n is n * total."""
    model, found = Model(optimizer, layers=1), []
    for step in range(1, 500):
        model.update(torch.full((4,), step * total))
        found.append([row.tolist() for row in model.rows() for _ in range(LAYERS)])
    return found
