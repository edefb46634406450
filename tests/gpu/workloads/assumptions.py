"""Each assumption of the simulation as an experiment, in plain torch. check_gpu.py runs them.

An experiment reports what it saw and is then killed, whatever is still stuck.
"""

import signal
import sys
import threading
import time

import nccl
import torch
import torch.distributed as dist

import ddp
import events
from events import emit

PATIENCE = 4


class Call(threading.Thread):
    def __init__(self, function):
        super().__init__(daemon=True)
        self.function, self.error, self.value = function, None, None
        self.device = torch.cuda.current_device()
        self.start()

    def run(self):
        torch.cuda.set_device(self.device)
        try:
            self.value = self.function()
        except Exception as error:
            self.error = error

    def outcome(self, seconds=PATIENCE):
        self.join(seconds)
        if self.is_alive():
            return "hangs"
        return f"raises {type(self.error).__name__}" if self.error else "returns"


def abort(group=None):
    (group or dist.group.WORLD)._get_backend(torch.device("cuda")).abort()


def alone():
    """Go on in rank 0. The others stay, and do nothing."""
    if not dist.is_initialized():
        ddp.init()
    if events.rank:
        events.idle()


def blocked(call):
    assert call.outcome(0.5) == "hangs", "it was not stuck"
    return call


def release_before_abort_returns():
    alone()
    reading = blocked(Call(ddp.total))
    aborting = Call(abort)
    if reading.outcome() != "returns":
        return f"the read {reading.outcome(0)}"
    return "the read returns first" if aborting.is_alive() else "the abort returns first"


def value_after_abort():
    alone()
    reading = blocked(Call(ddp.total))
    Call(abort)
    if reading.outcome() != "returns":
        return reading.outcome(0)
    return "the right value" if reading.value == 2 else "a wrong value, no error"


def _two_stuck_groups():
    ddp.init()
    groups = [dist.group.WORLD, dist.new_group()]
    ddp.total(groups[1])
    alone()
    tensors = [ddp.one() for _ in groups]
    for group, tensor in zip(groups, tensors, strict=True):
        ddp.kept.append(dist.all_reduce(tensor, group=group, async_op=True))
    return groups


def groups_one_by_one():
    groups = _two_stuck_groups()
    return Call(lambda: list(map(abort, groups))).outcome()


def groups_through_torch():
    _two_stuck_groups()
    return Call(dist.distributed_c10d._abort_process_group).outcome()


def groups_at_once():
    calls = [Call(lambda group=group: abort(group)) for group in _two_stuck_groups()]
    return " and ".join(sorted({call.outcome() for call in calls}))


def first_collective():
    ddp.take_a_gpu()
    dist.init_process_group("nccl", device_id=torch.device("cuda", torch.cuda.current_device()))
    alone()
    reading = blocked(Call(ddp.total))
    Call(abort)
    return reading.outcome()


def _abort_after_the_peers():
    ddp.init()
    if events.rank:
        events.wait_for("queued")
        abort()
        emit("aborted")
        events.idle()
    ddp.kept.append(ddp.queue())
    emit("queued")
    events.wait_for("aborted")
    time.sleep(1)
    return Call(abort).outcome()


def destroy_after_the_peers_abort():
    if (outcome := _abort_after_the_peers()) != "returns":
        return f"the abort {outcome}"
    return Call(dist.destroy_process_group).outcome()


def report_after_the_peers_abort():
    """Whether an exit beside that import crashes is a race, so the import is what we look for."""

    def note(event, _):
        if event == "import" and threading.get_ident() not in threading._active:
            imported.set()

    imported = threading.Event()
    sys.addaudithook(note)
    _abort_after_the_peers()
    return "imports on a thread of torch's" if imported.wait(2 * PATIENCE) else "no such import"


def destroy_alone():
    alone()
    return Call(dist.destroy_process_group).outcome()


def abort_behind_destroy():
    alone()
    backend = dist.group.WORLD._get_backend(torch.device("cuda"))
    ddp.kept.append(ddp.queue())
    destroying = Call(dist.destroy_process_group).outcome(2)
    return f"destroy {destroying}, abort {Call(backend.abort).outcome()}"


def exit_with_a_stuck_collective():
    alone()
    ddp.kept.append(ddp.queue())
    emit("exiting")
    sys.exit()


def neighbour():
    """Rank 2 is absent. Rank 0 aborts, and rank 1 is next in the ring."""
    ddp.init()
    if events.rank == 2:
        events.idle()
    reading = blocked(Call(ddp.total))
    emit("queued")
    events.wait_for("queued", 2)
    if events.rank == 0:
        abort()
        events.idle()
    if reading.outcome() != "returns":
        return reading.outcome(0)
    return "the right value" if reading.value == 3 else "a wrong value, no error"


def _with_a_graph(end):
    ddp.init()
    graph = nccl.captured(ddp.one())
    graph.replay()
    torch.cuda.synchronize()
    ending = Call(end)
    if (outcome := ending.outcome()) != "hangs":
        return outcome
    graph.reset()
    return f"hangs, and after the graph's reset {ending.outcome()}"


def destroy_with_a_graph():
    return _with_a_graph(dist.destroy_process_group)


def abort_with_a_graph():
    return _with_a_graph(abort)


def synchronize_in_a_capture():
    ddp.init()
    try:
        nccl.captured(ddp.one(), lambda: Call(torch.cuda.synchronize).outcome())
    except RuntimeError:
        return "the capture fails"
    return "the capture succeeds"


def abort_behind_many():
    alone()
    tensor = ddp.one()
    for _ in range(30):
        dist.all_reduce(tensor)
    reading = blocked(Call(tensor.item))
    Call(abort)
    return "within 2 s" if reading.outcome(2) == "returns" else "later"


if __name__ == "__main__":
    signal.alarm(events.LIFE)
    emit("began")
    emit("seen", outcome=globals()[sys.argv[1]]())
    events.idle()
