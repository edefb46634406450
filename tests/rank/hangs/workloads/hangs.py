"""Jobs that hang, and honest ones that only look so. Tests find lines by their comments."""

import os
import queue
import sched
import signal
import sys
import threading
import time
import traceback
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import suppress
from datetime import timedelta
from multiprocessing.pool import ThreadPool
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader

import ddp
import events
from events import clean_up, emit, gate

LONG = 6  # seconds: longer than a verdict takes


def ones(count=1):
    return torch.ones(count) if ddp.BACKEND == "gloo" else torch.ones(count).cuda()


def pairs():
    """A group for each rank and the next, all used once."""
    world = dist.get_world_size()
    groups = [dist.new_group([rank, (rank + 1) % world]) for rank in range(world)]
    for group in groups:
        if group != dist.GroupMember.NON_GROUP_MEMBER:
            ddp.total(group)
    return groups


def connect(peer):
    """NCCL's first message on a route blocks in its call, and later ones on the GPU."""
    for _ in range(3):
        for call in (dist.send, dist.recv)[:: 1 if events.rank < peer else -1]:
            call(tensor := ones(), peer)
            tensor.item()


def tell_when_blocked(line):
    """Emit once the main thread has come to a line with this text."""

    def is_there():
        frames = traceback.extract_stack(sys._current_frames()[main])
        is_here = any("tell_when_blocked" in frame.line for frame in frames)
        return not is_here and any(line in frame.line for frame in frames)

    main = threading.get_ident()
    threading.Thread(target=lambda: events.wait(is_there) and emit("blocked"), daemon=True).start()


# Deadlocks


def cycle_of_groups(rank):
    with ddp.group():
        groups, first, second = pairs(), ones(), ones()
        emit("ready")
        dist.all_reduce(first, group=groups[rank])  # the cycle
        dist.all_reduce(second, group=groups[rank - 1])
        second.item()


def all_receive(rank):
    with ddp.group():
        connect(1 - rank)
        tensor = ones()
        emit("ready")
        dist.recv(tensor, 1 - rank)  # both receive
        tensor.item()


def all_send(rank):
    with ddp.group():
        connect(1 - rank)
        tensor = ones()
        emit("ready")
        dist.send(tensor, 1 - rank)  # both send
        dist.recv(tensor, 1 - rank)
        tensor.item()


def ring_of_batches(rank):
    with ddp.group():
        world = dist.get_world_size()
        batch = [dist.P2POp(dist.irecv, tensor := ones(), (rank - 1) % world)]
        for work in dist.batch_isend_irecv(
            [*batch, dist.P2POp(dist.isend, ones(), (rank + 1) % world)]
        ):
            work.wait()
        tensor.item()
        emit("ready")
        [work.wait() for work in dist.batch_isend_irecv(batch)]  # the batch
        tensor.item()


def different_operations(rank):
    with ddp.group():
        tensor = ones(8)
        emit("ready")
        if rank == 0:
            dist.all_reduce(tensor)  # one reduces
        else:
            dist.broadcast(tensor[:4], 0)  # one broadcasts
        tensor.tolist()


def different_sizes(rank):
    with ddp.group():
        tensor = ones(1 + rank)
        emit("ready")
        dist.all_reduce(tensor)  # of two sizes
        tensor.tolist()


def deadlocks_in_its_clean_up(rank):
    """Ctrl-C finds the ranks at different places, so what they do next does not match."""
    how = os.environ["JOB_HOW"]
    with ddp.group():
        if how == "half made":
            _look_while_each_group_is_made()
        groups, first = [dist.new_group(), dist.new_group()], dist.group.WORLD
        try:
            if rank == 0 and how in ("kept", "dropped"):
                works = [dist.broadcast(ones(), 0, async_op=True)]
                works *= how == "kept"
            if rank == 0 and how == "native":  # as where Ctrl-C lands just as the call returns
                type(first).broadcast.__wrapped__(first, [ones()])
            if rank == 0 and how == "half noted":  # or in the ledger's last call after that
                cut_short = mock.patch(
                    "nccl_spawn._rank.waits.ledger.ref", side_effect=KeyboardInterrupt
                )
                with cut_short, suppress(KeyboardInterrupt):
                    dist.broadcast(ones(), 0)
            if how == "first use":
                _hold_the_watchdog_until_first_use(groups[rank])
            emit("ready")
            events.idle()
        finally:
            if how == "messages":
                dist.recv(ones(), 1 - rank)
            dist.barrier(groups[rank] if how in ("groups", "first use", "half made") else None)


def _look_while_each_group_is_made():
    """As the watchdog may, when torch has listed the group but not yet its members."""
    c10d, ledger = dist.distributed_c10d, sys.modules["nccl_spawn._rank.waits.ledger"]
    make = c10d._new_process_group_helper
    c10d._new_process_group_helper = lambda *a, **k: (make(*a, **k), ledger.books())[0]


def _hold_the_watchdog_until_first_use(group):
    """Both threads find that the ledger has no book of this group, and the watchdog ends last."""
    ledger, has_come = sys.modules["nccl_spawn._rank.waits.ledger"], threading.Event()
    keys, main = ledger.communicators.keys, threading.get_ident()

    def slow_keys(asked):
        is_opening = asked is group and sys._getframe(1).f_code.co_name == "open_books"
        if is_opening and threading.get_ident() == main:
            has_come.wait(10)
        elif is_opening:
            has_come.set()
            deadline = time.monotonic() + 60
            while id(group) not in ledger._books and time.monotonic() < deadline:
                time.sleep(0.01)
        return keys(asked)

    ledger._books.pop(id(group), None)
    ledger.communicators.keys = slow_keys


def cleans_up_with_one_that_is_freed_first(rank):
    """Rank 1 cannot take the signal until its group is cut. Then it comes to rank 0's barrier."""
    with ddp.group():
        other = dist.new_group()
        try:
            if rank == 1:
                tell_when_blocked("group=other")
                dist.all_reduce(ones(), group=other)
            events.idle()
        finally:
            dist.barrier()
            emit("saved")


def runs_out_of_batches(rank):
    ddp.init()
    emit("ready")
    for _ in range(3 if rank == int(os.environ.get("JOB_WHO", 1)) else 5):
        dist.all_reduce(tensor := ones())  # one batch too many
        tensor.item()
    how = os.environ.get("JOB_HOW")
    if how == "_exit":
        os._exit(0)
    if how:
        dist.destroy_process_group()
    if how == "works on":
        events.idle()


def awaits_a_message_of_one_that_left(rank):
    """It asks before rank 2 has gone, and does something else before it waits; or only after."""
    if rank == 2:
        emit("leaves")
    ddp.init()
    is_late = os.environ["JOB_HOW"] == "late"
    if rank == 1:
        if is_late:
            events.wait(lambda: not os.path.exists(f"/proc/{events.read('leaves')[0]['pid']}"))
        work = dist.irecv(ones(), 2)
        emit("asked")
        dist.recv(ones(), 0)
        work.wait()
    elif rank == 0:
        dist.isend(ones(), 1).wait()
    elif not is_late:
        events.wait_for("asked")


def never_joins(rank):
    if rank != int(os.environ.get("JOB_WHO", 1)):
        emit("ready")
        ddp.init()


def hides_its_error(rank):
    ddp.init()
    tensor = ones(8)
    # The call's own line will not do: a rank that Ctrl-C finds on its way in never gets stuck.
    tell_when_blocked(".wait()" if ddp.BACKEND == "gloo" else "barrier()" if rank else "tolist")
    try:
        if rank == 1:
            raise ValueError("the loss is nan")
        dist.all_reduce(tensor)
        tensor.tolist()
    finally:
        dist.barrier()  # in its finally


def uneven_ddp(rank):
    with ddp.group():
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(2, 2))
        for step in range(3 + rank):
            loss = model(torch.ones(2)).sum()
            if step == 2:
                emit("ready")
            loss.backward()  # the last backward
        dist.barrier()  # after the epoch


def beside_idle_threads(rank):
    def heartbeat():
        while not done.wait(0.2):
            print(end="", file=sys.stderr)

    done = threading.Event()
    threading.Thread(target=heartbeat, daemon=True).start()
    next(loader := ddp.batches()), loader
    all_receive(rank)


def recovers_at_its_timeout(rank):
    ddp.init()
    options, short = dist.AllreduceOptions(), timedelta(seconds=LONG)
    if os.environ["JOB_HOW"] == "call":
        options.timeout, short = short, None
    group = dist.new_group(timeout=short)
    if rank == 0:
        with suppress(RuntimeError):
            dist.all_reduce(ones(), group=group) if short else group.allreduce(
                [ones()], options
            ).wait()
    dist.barrier()


def only_at_first(rank):
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
        all_receive(rank)


def uses_what_we_wrap(rank):
    """Under torch.compile, and through subclasses that pybind11 calls back."""

    class Done(dist.Work):
        pass

    class Doubling(dist.ProcessGroup):
        def allreduce(self, tensors, options=None):
            tensors[0].mul_(2)
            return Done()

    @torch.compiler.disable
    def begin(tensor):
        return dist.all_reduce(tensor, async_op=True)

    def step(tensor):
        work = begin(tensor := tensor + 1)
        work.wait()
        torch._dynamo.graph_break()
        dist.all_reduce(tensor, async_op=True).wait()
        dist.barrier()
        return tensor * 2

    def backend(graph, inputs):
        graphs.append(len(graph.graph.nodes))
        return graph

    graphs = []
    with ddp.group():
        results = [torch.compile(step, backend=backend)(ones()).item() for _ in range(3)]
        dist.all_reduce(sparse := torch.ones(2).to_sparse())
        group = Doubling(0, 1)
        group.allreduce([doubled := ones()])
        try:
            group.broadcast([ones()])
        except RuntimeError as error:
            results.append(type(error).__name__)
        reference = weakref.ref(tensor := ones())
        dist.all_reduce(tensor)
        del tensor
        is_freed = events.wait(lambda: reference() is None, 20)
        facts = [results, graphs, sparse.to_dense().tolist(), doubled.item(), is_freed]
        emit("told", what=facts)


def subclasses_what_we_wrap(rank):
    class Plain(dist.Work):
        pass

    class Done(dist.Work):
        def wait(self, timeout=None):
            return "done"

    class Both(Plain, Done):
        pass

    class Counting(dist.ProcessGroup):
        def allreduce(self, *args):
            calls.append("allreduce")
            return super().allreduce(*args)

        def barrier(self, *args):
            calls.append("barrier")
            return dist.ProcessGroup.barrier(self, *args)

    signal.alarm(60)
    calls, cpu, gloo = [], torch.device("cpu"), dist.ProcessGroup.BackendType.GLOO
    with ddp.group():
        group = Counting(rank, 2)
        group._register_backend(cpu, gloo, dist.group.WORLD._get_backend(cpu))
        group._set_default_backend(gloo)
        group.allreduce([tensor := ones()], dist.AllreduceOptions()).wait()
        group.broadcast([tensor]).wait()
        group.barrier(dist.BarrierOptions()).wait()
        emit("told", what=[calls, tensor.item(), Both().wait()])


def leaves_it_to_a_pool(rank):
    """Each time, the barrier that breaks the cycle is yet to be handed to a thread."""

    def pause():
        time.sleep(LONG)

    def meet(*_):
        dist.barrier(side)

    def queued():
        (pool := ThreadPoolExecutor(1)).submit(pause)
        pool.submit(meet)

    def scheduled():
        (plan := sched.scheduler()).enter(0, 0, pause)
        plan.enter(0, 1, meet)
        threading.Thread(target=plan.run).start()

    def server():
        """As a web server's, its thread runs a library's code until a request comes."""
        text, space = "def serve(pause, answers): pause(6); answers[0]()", {"__name__": "server"}
        exec(compile(text, "/site-packages/server.py", "exec"), space)
        threading.Thread(target=space["serve"], args=(time.sleep, [meet])).start()

    ways = {
        "server": server,
        "queued": queued,
        "scheduled": scheduled,
        "callback": lambda: ThreadPoolExecutor(1).submit(pause).add_done_callback(meet),
        "process": lambda: processes.submit(time.sleep, LONG).add_done_callback(meet),
        "pool": lambda: threads.apply_async(pause, callback=meet),
    }
    processes, threads = ProcessPoolExecutor(1), ThreadPool(1)
    processes.submit(int).result()
    with ddp.group(), processes, threads:
        side = dist.new_group()
        (meet if rank else ways[os.environ["JOB_HOW"]])()
        ddp.total()


def beside_a_prefetcher(rank):
    def prefetch():
        for _ in range(2):
            batches.put(ones())

    batches = queue.Queue(1)
    threading.Thread(target=prefetch, daemon=True).start()
    all_receive(rank)


def skips_a_backward_of_two_buckets(rank):
    with ddp.group():
        layers = torch.nn.Sequential(torch.nn.Linear(600, 600), torch.nn.Linear(600, 600))
        model = torch.nn.parallel.DistributedDataParallel(layers, bucket_cap_mb=1)
        for _ in range(3 + rank):
            model(torch.ones(600)).sum().backward()
        dist.barrier()


def counts_its_signals(rank):
    """Python's own handler writes each signal to the descriptor, also while it is blocked."""

    def listen():
        while data := os.read(reader, 1):
            emit("signal", signum=data[0])

    reader, writer = os.pipe2(0)
    os.set_blocking(writer, False)
    for signum in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP, signal.SIGALRM}:
        signal.signal(signum, lambda signum, frame: None)
    signal.set_wakeup_fd(writer)
    threading.Thread(target=listen, daemon=True).start()
    all_receive(rank)


def with_own_handler(rank):
    signal.signal(signal.SIGTERM, lambda signum, frame: None)
    all_receive(rank)


def sends_to_one_that_left(rank):
    with ddp.group():
        connect(1 - rank)
        if rank == 0:
            events.idle()
        signal.signal(signal.SIGTERM, lambda signum, frame: None)
        (dist.send if os.environ["JOB_HOW"] == "send" else dist.recv)(tensor := ones(), 0)
        tell_when_blocked("item()")
        tensor.item()


# Honest waits. Each must end by itself, with nothing said


def evaluates():
    if events.rank == 0:
        until = time.monotonic() + LONG
        while time.monotonic() < until:
            ones().item()
    ddp.total()


def holds_the_gil():
    if events.rank == 0:
        events.ctypes.PyDLL(None).sleep(LONG)
    ddp.total()


def idles_as_a_stage():
    time.sleep(LONG * (events.rank == 0))
    (dist.recv if events.rank else dist.send)(tensor := ones(), 1 - events.rank)
    tensor.item()


def crosses_asynchronously():
    first, second = [dist.new_group() for _ in range(2)][:: -1 if events.rank else 1]
    for group in sorted((first, second), key=lambda each: each.group_name):
        ddp.total(group)
    tensors = ones(), ones(), ones()
    works = [dist.all_reduce(tensors[0], group=first, async_op=True)]
    os.environ["NCCL_SIM_COLLECTIVE_MS"] = str(1000 * LONG)
    dist.all_reduce(tensors[1])
    tensors[1].item()
    os.environ["NCCL_SIM_COLLECTIVE_MS"] = "0"
    time.sleep(LONG * (ddp.BACKEND == "gloo"))
    works.append(dist.all_reduce(tensors[2], group=second, async_op=True))
    for work in works:
        work.wait()


def leaves_it_to_a_thread():
    def rescue():
        time.sleep(LONG)
        dist.send(torch.ones(1), 1, group)

    group = dist.new_group(backend="gloo")
    if events.rank == 0:
        threading.Thread(target=rescue, daemon=True).start()
    dist.recv(torch.ones(1), 1 - events.rank, group)
    if events.rank == 1:
        dist.send(torch.ones(1), 0, group)


def leaves_it_to_a_timer():
    group = dist.new_group(backend="gloo")
    if events.rank == 0:
        threading.Timer(LONG, dist.send, (torch.ones(1), 1, group)).start()
    dist.recv(torch.ones(1), 1 - events.rank, group)
    if events.rank == 1:
        dist.send(torch.ones(1), 0, group)


def waits_with_a_timeout():
    group = dist.new_group(backend="gloo")
    with suppress(RuntimeError):
        dist.irecv(torch.ones(1), 1 - events.rank, group).wait(timedelta(seconds=LONG))


HONEST = [evaluates, holds_the_gil, idles_as_a_stage, crosses_asynchronously]
HONEST += [leaves_it_to_a_thread, leaves_it_to_a_timer, waits_with_a_timeout]


def honest(rank):
    with ddp.group():
        for each in HONEST:
            each()
            ddp.total()
            emit("passed", kind=each.__name__)


def keeps_moving(rank):
    """Each way for longer than the hang timeout, which no count alone would show."""
    time.sleep(8)
    with ddp.group():
        for _ in range(45):
            time.sleep(0.2)
            (dist.recv if rank else dist.send)(tensor := ones(), 1 - rank)
            tensor.item()
        if ddp.BACKEND != "gloo":
            os.environ["NCCL_SIM_COLLECTIVE_MS"] = "500"
            for _ in range(18):
                dist.all_reduce(tensor)
            tensor.item()
            os.environ["NCCL_SIM_COLLECTIVE_MS"] = "0"
            with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
                dist.all_reduce(tensor)
            for _ in range(45):
                time.sleep(0.2)
                graph.replay()
                torch.cuda.synchronize()


def short_steps(rank, seconds=0.02):
    with ddp.group():
        emit("ready")
        for _ in range(int(events.LIFE / seconds)):
            time.sleep(seconds * (rank == 0))
            ddp.total()


def long_steps(rank):
    short_steps(rank, 3)


def holds_the_gil_for_good(rank):
    with ddp.group():
        if rank == 1:
            events.block_in_native_code(hold_gil=True)
        ddp.total()


def stalls(rank):
    """Each even rank waits for the next, which computes, holds the GIL, is paused or sleeps."""
    with ddp.group():
        group, began = dist.new_subgroups(2)[0], time.monotonic()
        emit("ready")
        if rank == 0:
            dist.barrier(group)
        elif rank == 2:
            dist.all_reduce(ones(), group=group)
        elif rank == 4:
            dist.recv(ones(), 5)
        elif rank == 6:
            dist.monitored_barrier(group)
        elif rank == 7:
            gate()
            dist.monitored_barrier(group)
        elif rank == 1:
            while time.monotonic() < began + 115:  # enough to count as work
                sum(range(10**6)), time.sleep(0.05)
            while not os.path.exists(os.environ["JOB_EVENTS"] + ".gate"):
                sum(range(1000))
            dist.barrier(group)
        elif rank == 3:
            script = (
                f"until [ -e $JOB_EVENTS.gate ] || [ $((i+=1)) = {events.LIFE} ]; do sleep 1; done"
            )
            events.ctypes.PyDLL(None).system(script.encode())
            dist.all_reduce(ones(), group=group)
        else:
            gate()
            dist.send(ones(), 4)


class StuckData(torch.utils.data.Dataset):
    def __len__(self):
        return 4

    def __getitem__(self, index):
        emit("ready")
        gate()  # in the worker
        return index


def waits_for_its_loader(rank):
    def prefetch():
        gate()  # in the thread

    with ddp.group():
        if rank == 1:
            threading.Thread(target=prefetch, name="prefetch").start()
            list(
                DataLoader(
                    StuckData(), num_workers=2, multiprocessing_context=os.environ["JOB_HOW"]
                )
            )
        ddp.total()


def finishes_or_waits(rank):
    """Rank 0 is done, and rank 1 waits for rank 2."""
    with clean_up():
        ddp.init()
        group = dist.new_group([1, 2])
        emit("ready")
        if rank == 2:
            gate()  # the slow one
        if rank:
            ddp.total(group)
