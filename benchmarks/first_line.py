"""Prints when the job is started, and when each rank comes here: first_line.py ours|torch"""

import os
import sys
import time


def say_when():
    os.write(1, f"{time.monotonic()}\n".encode())


if __name__ == "__main__":
    import torch.multiprocessing

    import nccl_spawn

    say_when()
    start = nccl_spawn.start if sys.argv[1] == "ours" else torch.multiprocessing.start_processes
    start(abs, nprocs=2)
else:
    say_when()
