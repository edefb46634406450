"""Workloads that a stop finds in an update or a save. None of them knows of the launcher."""

import ctypes
import os
import pickle
import signal
import sys
import threading
import time

import numpy as np
import torch
import torch.distributed as dist
from numpy import savez  # by name, as scripts do
from torch import save

import ddp
import events
from events import clean_up, emit, gate, idle

HOW = os.environ.get("JOB_HOW", "")


def meet_the_signal(seconds=1.0):
    """Long enough for several of the watchdog's nudges."""
    emit("inside")
    gate()
    for _ in range(int(seconds * 100)):
        time.sleep(0.01)


class Pausing(torch.optim.Optimizer):
    def __init__(self, params, pause=meet_the_signal):
        super().__init__(params, {})
        self.pause = pause

    @torch.no_grad()
    def step(self, closure=None):
        first, second = self.param_groups[0]["params"]
        first.add_(1)
        (closure or self.pause)()
        second.add_(1)


class Uninitialised(torch.optim.Optimizer):
    """As timm's Lookahead, which torch therefore does not wrap."""

    def __init__(self, params):
        self.param_groups, self.pause = [{"params": params}], meet_the_signal

    def step(this):
        for index, each in enumerate(this.param_groups[0]["params"]):
            index and this.pause()
            each.data.add_(1)


class Watched(dict):
    """An optimizer's state, which pauses torch's own step once it has begun on a second group."""

    def __missing__(self, key):
        if len(self) == 1:
            meet_the_signal()
        return self.setdefault(key, {})


def weights():
    params = [torch.nn.Parameter(torch.zeros(1)) for _ in range(2)]
    for each in params:
        each.grad = -torch.ones(1)
    return params


def one_step(params):
    if "Adam" in HOW:
        optimizer = torch.optim.Adam([{"params": [each]} for each in params], lr=1)
        optimizer.state = Watched()
        return optimizer.step
    if "hook" in HOW:
        optimizer = torch.optim.SGD(params[:1], lr=1)
        optimizer.register_step_post_hook(lambda *_: (meet_the_signal(), params[1].data.add_(1))[0])
        return optimizer.step
    if "closure" in HOW:
        return lambda: Pausing(params).step(meet_the_signal)
    if "compiled" in HOW:

        def backend(graph, inputs):
            """Pauses a graph of Adam's after its first change of a weight."""
            changes = [node for node in graph.graph.nodes if "addcdiv_" in str(node.target)]
            for node in changes[:1]:
                with graph.graph.inserting_after(node):
                    graph.graph.call_function(meet_the_signal)
            graph.recompile()
            return graph

        return torch.compile(torch.optim.Adam(params, lr=1).step, backend=backend)
    return (Uninitialised if "uninitialised" in HOW else Pausing)(params).step


def updates(rank):
    def tell_weights(*_):
        emit("saved", weights=[round(each.item()) for each in params])

    params = weights()
    step = one_step(params)
    if "handler saves" in HOW:
        signal.signal(signal.SIGTERM, lambda *_: (tell_weights(), os._exit(0)))
    if "handler exits" in HOW:
        signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
    with clean_up():
        try:
            step()
            emit("went on")
        finally:
            tell_weights()


def update_never_ends(rank):
    def pause():
        emit("inside")
        for _ in range(events.LIFE * 10):
            time.sleep(0.1)
            "progress" in HOW and params[0].add_(1)

    params = weights()
    save("old", "checkpoint")
    with clean_up():
        try:
            Pausing(params, pause).step()
        finally:
            save({"weights": [each.detach() for each in params]}, "checkpoint")


def lbfgs_never_ends(rank):
    def closure():
        emit("inside")
        time.sleep(0.1)
        for each in params:
            each.grad = torch.randn(1)
        return torch.randn(())

    params = weights()
    try:
        torch.optim.LBFGS(params, lr=0.01, max_iter=2000, tolerance_change=-1e30).step(closure)
    except KeyboardInterrupt:
        save({"new": params}, "checkpoint")


def zero_loses_its_peer(rank):
    from torch.distributed.optim import ZeroRedundancyOptimizer

    save("old", "checkpoint") if rank == 0 else None
    ddp.init()
    optimizer = ZeroRedundancyOptimizer(params := weights(), torch.optim.SGD, lr=1)
    try:
        os._exit(3) if rank else optimizer.step()
    finally:
        save(params, "checkpoint")


def is_in_a_guard(rank):
    """Dynamo's native code calls this, and takes any exception for a guard that has failed."""
    guards = torch._C._dynamo.guards.RootGuardManager()
    scope = {"pause": meet_the_signal}
    exec("def guard(value): return bool(pause())", scope)
    guards.add_lambda_guard(scope["guard"], ["pause"], None)
    with clean_up():
        guards.check(1)
        idle()


def closure_is_stuck(rank):
    def closure():
        emit("inside")
        idle() if "sleeps" in HOW else dist.recv(torch.zeros(1), src=1 - rank)

    with ddp.group():
        (Pausing if "own" in HOW else torch.optim.Adam)(weights()).step(closure)


class Slow:
    """Stands for an array that takes long to write."""

    def __init__(self, pause=meet_the_signal):
        self.pause = pause

    def __reduce__(self):
        self.pause()
        return int, (1,)

    def __array__(self, *args, **kwargs):
        self.pause()
        return np.ones(1)


class SlowDict(dict):
    def items(self):
        self.pause()
        return super().items()


def write(pause, path="checkpoint"):
    """Leaves "checkpoint", with NumPy's ending if it adds one."""
    writer = HOW.partition(",")[0]
    if writer == "safetensors":
        from safetensors.torch import save_file

        tensors = SlowDict(new=torch.ones(1))
        pauses = [pause]
        tensors.pause = lambda: pauses and pauses.pop()()
        save_file(tensors, path)
    elif writer == "savez":
        savez(path, first=np.ones(1), new=Slow(pause))
    elif writer == "np.save":
        np.save(file=path, arr=Slow(pause))
    elif writer == "held open":
        with open(path, "r+b" if "to write" in HOW else "rb") as file:
            save({"new": Slow(pause)}, path)
            emit("read back", is_new=b"new" in file.read())
    elif writer == "pickle":
        with open(path, "wb") as file:
            pickle.dump({"new": Slow(pause)}, file)
        "exits" in HOW and os._exit(1)
    elif writer == "text":
        with open(path, "w") as file:
            pause()
            file.write("new")
    elif writer == "never closed":
        ddp.kept.append(open(path, "wb"))  # noqa: SIM115
        save({"new": Slow(pause)}, ddp.kept[-1])
    elif writer == "open file":
        with open(path, "wb") as file:
            save({"new": Slow(pause)}, file)
    else:
        save({"new": Slow(pause)}, f=path, _use_new_zipfile_serialization=writer != "legacy")


def hold_the_gil():
    emit("inside")
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    sum(map(ctypes.PyDLL(None).usleep, [100_000] * 70))  # longer than an untaken signal is left
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def never_ends():
    emit("inside")
    idle()


def saves(rank):
    if "handler exits" in HOW:
        signal.signal(signal.SIGTERM, lambda *_: (emit("handled"), sys.exit(3)))
    with clean_up():
        if "thread" in HOW:
            threading.Thread(target=write, args=[meet_the_signal], daemon=True).start()
            idle()
        write(hold_the_gil if "GIL" in HOW else never_ends if "endless" in HOW else meet_the_signal)
        emit("went on")


def saves_through_a_library(rank):
    import accelerate
    import transformers

    config = transformers.GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1)
    model, accelerator = transformers.GPT2Model(config), accelerate.Accelerator(cpu=True)
    accelerator.prepare(model)
    model.register_state_dict_pre_hook(lambda *_: meet_the_signal())
    (model.save_pretrained if HOW == "save_pretrained" else accelerator.save_state)("checkpoint")
    emit("went on")


def saves_in_finally(rank):
    try:
        emit("ready")
        gate()
    finally:
        write(never_ends if "endless" in HOW else bool, os.environ.get("JOB_PATH", "checkpoint"))
        emit("saved")
