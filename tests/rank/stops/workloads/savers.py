"""Ways to save at a stop that torchrun keeps. Each tells "saved" once, if it gets that far."""

import asyncio
import ctypes
import multiprocessing
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import suppress
from signal import SIGTERM

import events
from events import emit, idle, tell

SAVE = 5  # longer than any wait of the stop's but the grace
HOW = os.environ.get("JOB_HOW", "")


def save(*_):
    time.sleep(SAVE)
    tell("saved")


def flag():
    stop = []
    signal.signal(SIGTERM, lambda *_: stop.append(1))
    return stop


def wait_for_flag():
    stop = flag()
    emit("ready")
    events.wait(lambda: stop)


def python(function):
    return [sys.executable, "-c", f"import savers; savers.{function}()"]


def gloo():
    import torch.distributed as dist

    dist.init_process_group("gloo")
    return sys.modules["torch"], dist


# Peers


def handler_on_rank_zero(rank):
    torch, _ = gloo()
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 4))
    if rank == 0:
        signal.signal(SIGTERM, lambda *_: sys.exit(save()))
    for step in range(50 * events.LIFE):
        time.sleep(0.02)
        model(torch.ones(4)).sum().backward()
        if step == 1:
            emit("ready")


def shards_to_rank_zero(rank):
    """Rank 2 has long left when rank 1 sends."""
    torch, dist = gloo()
    dist.barrier()
    wait_for_flag()
    if rank == 0:
        for source in (2, 1):
            dist.recv(torch.ones(4), source)
        tell("saved")
    else:
        time.sleep(SAVE * (rank == 1))
        dist.send(torch.ones(4), 0)
    dist.destroy_process_group()


def two_of_three_save_together(rank):
    torch, dist = gloo()
    pair = dist.new_group([0, 1])
    wait_for_flag()
    if rank < 2:
        time.sleep(SAVE * rank)
        dist.all_reduce(torch.ones(1), group=pair)
        rank or tell("saved")


def gathers_in_finally(rank):
    """Rank 1 is in the gather already."""
    torch, dist = gloo()
    try:
        if rank == 0:
            events.wait_for("ready")
            emit("ready")
            idle()
    finally:
        time.sleep(SAVE * (rank == 0))
        threading.Timer(0.5, emit, ["ready"]).start() if rank else None
        dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))
        rank or tell("saved")


def makes_a_group_for_the_save(rank):
    _, dist = gloo()
    wait_for_flag()
    time.sleep(SAVE * rank)
    dist.barrier(dist.new_group())
    rank or tell("saved")


def saves_in_an_exit_handler(rank):
    import atexit

    _, dist = gloo()
    rank or atexit.register(lambda: (dist.barrier(), tell("saved")))
    wait_for_flag()
    if rank:
        time.sleep(SAVE)
        dist.barrier()


# One rank


def long_native_call(rank):
    libc, mutex = ctypes.CDLL(None), ctypes.create_string_buffer(64)
    libc.pthread_mutex_lock(mutex)
    try:
        emit("ready")
        libc.pthread_mutex_timedlock(mutex, (ctypes.c_long * 2)(int(time.time()) + 9, 0))
    finally:
        tell("saved")


def runs_stages(rank):
    def train():
        emit("ready")
        idle()

    for stage in (train, save):
        with suppress(KeyboardInterrupt, SystemExit):
            stage()


def reads_a_child(rank):
    flag()
    producer = subprocess.Popen(["sleep", str(events.LIFE)], stdout=subprocess.PIPE)
    emit("ready")
    producer.stdout.read()
    save()


def uploads_in_its_clean_up(rank):
    wait_for_flag()
    subprocess.Popen(python("save"), start_new_session=HOW == "detached")


def uploads_and_ends(rank):
    """torchrun signals no group whose rank has exited."""
    if rank == 0:
        subprocess.Popen(python("save"))
        emit("ending")
        sys.exit(HOW == "fails")
    events.wait_for("ending")
    time.sleep(1)
    sys.exit(1)


def waits_for_a_detached_upload(rank):
    upload = [sys.executable, "-c", "import savers; savers.emit('ready'); savers.save()"]
    subprocess.run(upload, start_new_session=True)


def saves_at_sigint_alone(rank):
    """The ranks of start_processes get SIGINT when their parent dies."""
    signal.signal(signal.SIGINT, lambda *_: sys.exit(save()))
    emit("ready")
    idle()


# Trainers below it


def catches_ctrl_c():
    try:
        emit("ready")
        idle()
    except KeyboardInterrupt:
        save()


def has_a_helper_that_catches_ctrl_c(rank):
    if HOW == "executor":
        with ProcessPoolExecutor(1) as pool:
            pool.submit(catches_ctrl_c).result()
    child = multiprocessing.get_context("spawn").Process(target=catches_ctrl_c, daemon=True)
    child.start()
    try:
        child.join()
    finally:
        child.join()


def dies_above_its_trainer(rank):
    subprocess.Popen(python("trainer"))
    events.wait_for("ready")
    os.kill(os.getpid(), signal.SIGKILL)


def trainer(*_):
    signal.signal(SIGTERM, lambda *_: sys.exit(143))
    try:
        emit("ready")
        idle()
    finally:
        save()


def has_a_pool_of_trainers(rank):
    if HOW == "executor":
        with ProcessPoolExecutor(1) as pool:
            pool.submit(trainer).result()
    else:
        with multiprocessing.get_context(HOW).Pool(1) as pool:
            pool.map(trainer, [0])


def ends_its_trainer_in_finally(rank):
    child = subprocess.Popen(python("trainer"))
    try:
        events.wait(lambda: child.poll() is not None)
    finally:
        child.terminate()
        if HOW == "after a wait":
            with suppress(subprocess.TimeoutExpired):
                child.wait(0.5)
        os.killpg(0, signal.SIGKILL) if HOW == "by its group" else child.kill()


def awaits_its_trainer_in_asyncio(rank):
    async def main():
        child = await asyncio.create_subprocess_exec(*python("trainer"))
        try:
            await child.wait()
        finally:
            child.kill()

    asyncio.run(main())


# Helpers. torchrun's signal ends these.


def needs_a_helper(rank):
    use = HELPERS[HOW]()
    use()
    wait_for_flag()
    time.sleep(0.5)
    use()
    tell("saved")


def needs_a_busy_helper_after_ctrl_c(rank):
    try:
        with ProcessPoolExecutor(1) as workers:
            workers.submit(emit, "ready")
            workers.submit(save)
            idle()
    except KeyboardInterrupt:  # which is also on a forked helper's stack
        pass


def pool(method):
    workers = multiprocessing.get_context(method).Pool(1)
    pid = workers.apply(os.getpid)
    return lambda: workers.apply_async(os.getpid).get(20) == pid or 1 / 0


def executor():
    workers = ProcessPoolExecutor(1)
    return lambda: workers.submit(abs, 1).result(20)


def daemon():
    ours, theirs = multiprocessing.Pipe()
    serve = lambda: [theirs.send(theirs.recv()) for _ in range(9)]  # noqa: E731
    multiprocessing.get_context("fork").Process(target=serve, daemon=True).start()
    theirs.close()
    return lambda: (ours.send(1), ours.recv())


def checkpoint_process():
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint.state_dict_saver import AsyncCheckpointerType

    state = {"w": gloo()[0].ones(3)}
    kind = {"async_checkpointer_type": AsyncCheckpointerType.PROCESS}
    return lambda: dcp.async_save(state, checkpoint_id=str(time.time()), **kind).result(150)


def loader(method):
    from torch.utils.data import DataLoader

    batches = iter(DataLoader(range(999), num_workers=1, multiprocessing_context=method))
    return lambda: [next(batches) for _ in range(20)]


HELPERS = {
    "fork pool": lambda: pool("fork"),
    "spawn pool": lambda: pool("spawn"),
    "forkserver pool": lambda: pool("forkserver"),
    "executor": executor,
    "manager": lambda: multiprocessing.Manager().dict().keys,
    "daemon": daemon,
    "dcp": checkpoint_process,
    "fork loader": lambda: loader("fork"),
    "forkserver loader": lambda: loader("forkserver"),
}


# Others


def copies_then_moves(rank):
    """`ckpt` must never hold the first half alone."""
    with open("ckpt", "w") as file:
        file.write("old")
    copy = f"sh -c 'printf half > tmp; sleep {HOW}; printf whole > tmp'"
    trap = "trap : TERM; " * ("JOB_TRAP" in os.environ)
    for _ in range(8):
        subprocess.Popen(f"{trap}{copy}; mv tmp ckpt", shell=True, stderr=subprocess.DEVNULL)
    events.wait(lambda: os.path.exists("tmp"))


def has_an_error_of_its_own(rank):
    def train():
        with suppress(KeyboardInterrupt, SystemExit):
            emit("ready")
            idle()

    train()
    if HOW == "exit":
        raise SystemExit("no checkpoint: " + "disk full")
    raise RuntimeError("upload failed: " + "Connection reset by peer")


def races_with_async_save(rank):
    import torch.distributed.checkpoint as dcp

    torch, dist = gloo()
    started = threading.Event()

    class Planner(dcp.DefaultSavePlanner):
        def create_local_plan(self):
            rank or time.sleep(1)  # so that each rank uses the group in another order
            started.set()
            return super().create_local_plan()

    with events.clean_up():
        saving = dcp.async_save({"w": torch.ones(3)}, checkpoint_id="step", planner=Planner())
        rank and started.wait() and time.sleep(1)
        threading.Timer(2, emit, ["ready"]).start()
        dist.barrier()
        saving.result()
