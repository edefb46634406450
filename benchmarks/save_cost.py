"""As a rank: prints what our guard makes of the time of each save, with no stop and in one.

Each is timed in turns with the function that the guard calls, in the same process.
"""

import inspect
import signal
import statistics
import timeit

import numpy as np
import safetensors.torch
import torch

import ddp

ddp.init()
STATES = {
    "1 tensor of 1 kB": ({"w": torch.ones(256)}, 100),
    "1,000 tensors, 100 MB": ({f"w{i}": torch.ones(25_000) for i in range(1000)}, 1),
}
WRITERS = {
    "torch.save": (torch.save, lambda save, state: save(state, "file.pt")),
    "save_file": (safetensors.torch.save_file, lambda save, state: save(state, "file.st")),
    "np.savez": (np.savez, lambda save, state: save("file.npz", **state)),
}


def ratio(function, call, state, number):
    def seconds(save):
        return timeit.timeit(lambda: call(save, state), number=number)

    plain = inspect.unwrap(function)
    pairs = ((seconds(function), seconds(plain)) for _ in range(15))
    return statistics.median(ours / theirs for ours, theirs in pairs)


rows = {(writer, size): [] for writer in WRITERS for size in STATES}
for _ in ("no stop", "a stop"):
    for (writer, size), ratios in rows.items():
        ratios.append(ratio(*WRITERS[writer], *STATES[size]))
    signal.signal(signal.SIGTERM, lambda *_: None)
    signal.raise_signal(signal.SIGTERM)  # saves count that as a stop, but it sets no deadline
for (writer, size), ratios in rows.items():
    print(f"| `{writer}`, {size} | {ratios[0]:.2f} | {ratios[1]:.2f} |")
