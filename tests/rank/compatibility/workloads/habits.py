"""What other people's scripts do. Each runs the same under torch's launchers and ours.

`tell` records what is compared. In the `peer_fails` scenarios rank 1 fails once rank 0 is ready, so
that every launcher sends rank 0 a SIGTERM.
"""

import asyncio
import atexit
import ctypes
import multiprocessing
import os
import queue
import select
import signal
import subprocess
import sys
import threading
import time
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import wraps
from pathlib import Path
from signal import SIG_DFL, SIGHUP, SIGINT, SIGQUIT, SIGTERM
from unittest import mock

import events
from events import emit, idle, tell

SAVE = 5  # longer than a rank with no handler is given
WORK = 100  # rounds of 0.1 s. A rank that goes through them all was not stopped


def peer_fails(scenario):
    @wraps(scenario)
    def run(rank):
        if rank == 0:
            return scenario()
        events.wait_for("ready")
        raise ValueError("the cause")

    return run


def save_when_told(stop):
    emit("ready")
    events.wait(lambda: stop)
    time.sleep(SAVE)
    tell(f"saved after {len(stop)} signal")


# Handlers


def looks_at_the_process(rank):
    tell([signal.getsignal(each) for each in sorted(signal.valid_signals())])
    tell([signal.signal(each, signal.SIG_IGN) for each in (SIGINT, SIGTERM, SIGHUP, SIGQUIT)])
    tell(signal.set_wakeup_fd(-1))
    tell(signal.pthread_sigmask(signal.SIG_BLOCK, []))
    tell([len(threading.enumerate()), sys.gettrace(), sys.excepthook is sys.__excepthook__])
    tell([name for name in os.environ if name.startswith(("SPT", "NCCL_SPAWN_ROOM"))])


@peer_fails
def handles_only_over_the_default():
    stop = []
    if signal.getsignal(SIGTERM) == SIG_DFL:
        signal.signal(SIGTERM, lambda *_: stop.append(1))
    save_when_told(stop)


def work():
    emit("ready")
    for _ in range(WORK):
        time.sleep(0.1)
    tell("final model")


@peer_fails
def calls_the_previous_handler():
    def flush(signum, frame):
        tell("flushed")
        if callable(previous):
            return previous(signum, frame)
        signal.signal(signum, SIG_DFL)
        signal.raise_signal(signum)
        tell("outlived its signal")

    previous = signal.signal(SIGTERM, flush)
    work()


@peer_fails
def dies_by_the_default_after_its_clean_up():
    with suppress(SystemExit):
        work()
    signal.signal(SIGTERM, SIG_DFL)
    os.kill(os.getpid(), SIGTERM)
    time.sleep(1)
    tell("outlived its signal")


@peer_fails
def restores_every_handler():
    for each in signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}:
        if (handler := signal.getsignal(each)) is not None:
            signal.signal(each, handler)
    try:
        work()
    finally:
        tell("finally")


@peer_fails
def resets_its_handler_and_saves():
    stop = []
    signal.signal(SIGTERM, lambda *_: (stop.append(1), signal.signal(SIGTERM, SIG_DFL)))
    save_when_told(stop)


@peer_fails
def handles_in_an_event_loop():
    async def main():
        asyncio.get_running_loop().add_signal_handler(SIGTERM, (stop := asyncio.Event()).set)
        emit("ready")
        await asyncio.wait_for(stop.wait(), events.LIFE)
        tell("saved")

    asyncio.run(main())


# Swallowed signals


@peer_fails
def swallows_in_its_loop():
    for step in range(WORK):
        try:
            step or emit("ready")
            time.sleep(0.1)
        except BaseException:
            continue
    tell("final model")


@peer_fails
def swallows_in_a_helper():
    def guarded(step):
        with suppress(BaseException):
            step or emit("ready")
            time.sleep(0.1)

    for step in range(WORK):
        guarded(step)
    tell("final model")


@peer_fails
def swallows_late_in_a_step():
    for _ in range(2):
        try:
            emit("ready")
            idle()
        except BaseException as error:
            events.kept = error
    tell("final model")


@peer_fails
def swallows_in_a_rare_branch():
    for step in range(WORK):
        time.sleep(0.1)
        if step == 0:
            with suppress(BaseException):
                emit("ready")
                idle()
    tell("final model")


def save():
    for _ in range(SAVE * 10):
        time.sleep(0.1)
    tell("saved")


@peer_fails
def saves_in_except():
    for _ in range(2):
        try:
            work()
        except BaseException:
            save()
            raise


@peer_fails
def saves_after_the_block():
    for _ in range(2):
        try:
            work()
        except BaseException:
            break
    for _ in range(SAVE * 10):
        time.sleep(0.1)
    tell("saved")


@peer_fails
def saves_at_the_top_of_its_loop():
    stop = False
    for _ in range(3):
        if stop:
            return save()
        try:
            work()
        except BaseException:
            stop = True


@peer_fails
def saves_after_running_out_its_epochs():
    stop = False
    for _ in range(5):
        for _ in range(2):
            if stop:
                break
            try:
                work()
            except SystemExit:
                stop = True
    tell("saved")


@peer_fails
def saves_behind_a_flag_inside_its_try():
    stop = False
    for _ in range(3):
        try:
            if stop:
                save()
                break
            work()
        except SystemExit:
            stop = True


@peer_fails
def saves_after_a_comprehension():
    def fit():
        with suppress(SystemExit):
            work()

    [fit() for _ in range(1)]
    tell("saved")


# Another process, or native code, has the handler


def trainer(rank=0):
    stop = []
    for each in (SIGTERM, SIGINT):
        signal.signal(each, lambda *_: stop.append(1))
    save_when_told(stop)


TRAINER = [sys.executable, "-c", "import habits; habits.trainer()"]
EVALUATION = [sys.executable, "-c", "import events; events.emit('ready'); events.idle()"]


@peer_fails
def executes_the_trainer():
    os.execv(sys.executable, TRAINER)


@peer_fails
def runs_the_trainer():
    subprocess.run(TRAINER)
    tell("went on")


@peer_fails
def waits_for_a_child_with_no_handler():
    with subprocess.Popen(EVALUATION, stdout=subprocess.PIPE) as child:
        child.communicate()


@peer_fails
def reads_from_a_child_with_no_handler():
    with subprocess.Popen(EVALUATION, stdout=subprocess.PIPE) as child:
        for line in child.stdout:
            print(line)


def once_joined(target):
    """A fork can get going before its parent has returned from start()."""
    events.wait(lambda: "State:\tS" in Path(f"/proc/{os.getppid()}/status").read_text())
    target()


@peer_fails
def joins_children_with_no_handler():
    fork = multiprocessing.get_context("fork")
    children = [fork.Process(target=idle), fork.Process(target=once_joined, args=[work])]
    for child in children:
        child.start()
    for child in children:
        child.join()


@peer_fails
def kills_the_trainer_in_finally():
    child = subprocess.Popen(TRAINER)
    try:
        child.wait()
    finally:
        child.kill()


@peer_fails
def joins_a_daemon_that_trains():
    fork = multiprocessing.get_context("fork")
    (child := fork.Process(target=once_joined, args=[trainer], daemon=True)).start()
    child.join()


@peer_fails
def runs_the_trainer_under_gevent():
    import gevent.subprocess

    gevent.subprocess.run(TRAINER)


@peer_fails
def collects_the_trainers_output_in_finally():
    trainer = [sys.executable, "-c", "import habits; habits.trainer(); print(end='.' * 2**20)"]
    child = subprocess.Popen(trainer, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    try:
        child.communicate()
    finally:
        tell(str(len(child.communicate()[0])))


@peer_fails
def has_a_handler_and_runs_an_evaluation():
    upload = [sys.executable, "-c", "import habits; habits.save()"]
    uploads = []
    signal.signal(SIGTERM, lambda *_: uploads.append(subprocess.Popen(upload)))
    tell(subprocess.Popen(EVALUATION).wait())
    uploads[0].wait()


def cooperates_and_runs_an_evaluation(rank):
    from nccl_spawn import should_stop

    while not should_stop():
        tell(subprocess.run(EVALUATION).returncode)
    save()


def saves_once_ctrl_c_has_ended_a_slow_child(rank):
    code = f"import signal; signal.signal(2, lambda *_: None); {EVALUATION[-1]}"
    try:
        subprocess.run([sys.executable, "-c", code])
    finally:
        save()


def waits_for_a_trainer_that_uploads(rank):
    upload = "subprocess.run([sys.executable, '-c', 'import habits; habits.save()'])"
    code = f"""if True:
        import events, signal, subprocess, sys
        signal.signal(signal.SIGINT, lambda *_: sys.exit({upload}.returncode))
        events.emit("ready")
        events.idle()"""
    child = subprocess.Popen([sys.executable, "-c", code])
    try:
        child.wait()
    finally:
        time.sleep(1)


@peer_fails
def leaves_a_queue_unread():
    events.queue = multiprocessing.Queue()
    events.queue.put(bytes(2**20))
    work()


@peer_fails
def saves_through_a_child_with_no_handler():
    with subprocess.Popen(["cat"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as child:
        try:
            work()
        finally:
            time.sleep(1)
            tell(child.communicate(b"saved")[0].decode())


@peer_fails
def runs_the_trainer_in_a_shell():
    os.system(f"{sys.executable} -c 'import habits; habits.trainer()'; true")


@peer_fails
def joins_a_forked_trainer():
    signal.signal(SIGTERM, lambda *_: None)
    (child := multiprocessing.get_context("fork").Process(target=trainer)).start()
    child.join()


@peer_fails
def spawns_trainers_with_handlers():
    import torch.multiprocessing as mp

    mp.start_processes(trainer, start_method="fork")


@peer_fails
def spawns_trainers_on_a_busy_core():
    """Any other thread of the rank dies last."""
    import torch.multiprocessing as mp

    for each in map(int, os.listdir("/proc/self/task")):
        os.sched_setaffinity(each, [min(os.sched_getaffinity(0))])
        if each != os.getpid():
            os.sched_setscheduler(each, os.SCHED_BATCH, os.sched_param(0))
            os.setpriority(os.PRIO_PROCESS, each, 10)
    mp.start_processes(trainer, start_method="fork")


def waits_to_be_stopped(rank):
    work()


@peer_fails
def spawns_its_own_ranks():
    import torch.multiprocessing as mp

    mp.start_processes(waits_to_be_stopped, start_method="fork")


@peer_fails
def is_still_spawning_its_own_ranks():
    import torch.multiprocessing as mp

    sys.modules[mp.start_processes.__module__].ProcessContext = lambda *_: events.idle()
    mp.start_processes(waits_to_be_stopped, start_method="fork")


@peer_fails
def is_in_a_fork_hook_of_its_own_spawn():
    import torch.multiprocessing as mp

    os.register_at_fork(after_in_parent=events.idle)  # Python drops what is raised there
    mp.start_processes(waits_to_be_stopped, start_method="fork")


@peer_fails
def handles_in_c():
    stop = []
    handler = ctypes.CFUNCTYPE(None, ctypes.c_int)(stop.append)
    ctypes.CDLL(None).signal(SIGTERM, handler)
    save_when_told(stop)


@peer_fails
def takes_it_with_sigwait():
    signal.pthread_sigmask(signal.SIG_BLOCK, [SIGTERM])
    emit("ready")
    save_when_told([signal.sigtimedwait([SIGTERM], events.LIFE)])


# Threads and primitives


def joins_all_threads(rank):
    threading.Thread(target=time.sleep, args=(0.1,)).start()
    for thread in threading.enumerate():
        if thread is not threading.current_thread():
            thread.join(10)
            tell(thread.is_alive())


@peer_fails
def mocks_the_primitives():
    names = "time.sleep time.monotonic select.poll socket.socket threading.Thread threading.Lock"
    pause, broken = time.sleep, mock.Mock(side_effect=AssertionError)
    for name in names.split():
        mock.patch(name, broken).start()
    signal.signal(SIGTERM, lambda *_: stop.append(1))
    stop = []
    with mock.patch("time.monotonic", lambda: 0):
        emit("ready")
    for _ in range(10 * events.LIFE):
        stop or pause(0.1)
    pause(1)
    with mock.patch("time.monotonic", lambda: 0):
        tell(broken.mock_calls)


@peer_fails
def has_idle_threads():
    lock = threading.Lock()
    lock.acquire()

    def takes_the_lock():
        lock.acquire(timeout=events.LIFE)

    def gets(source):
        source.get(timeout=events.LIFE)

    threading.Thread(target=takes_the_lock).start()
    for source in (queue.Queue(), queue.SimpleQueue(), multiprocessing.Queue()):
        threading.Thread(target=gets, args=(source,)).start()
    events.pool = ThreadPoolExecutor(1)
    events.pool.submit(threading.Event().wait, events.LIFE)
    work()


@peer_fails
def waits_for_a_daemon_that_saves():
    done = threading.Event()
    threading.Thread(target=done.wait, args=(events.LIFE,)).start()
    try:
        work()
    finally:
        threading.Thread(target=lambda: (save(), done.set()), daemon=True).start()


def returns_on_sigterm():
    stop = []
    signal.signal(SIGTERM, lambda *_: stop.append(1))
    emit("ready")
    events.wait(lambda: stop)


@peer_fails
def leaves_its_save_to_a_timer():
    returns_on_sigterm()
    threading.Timer(2, tell, ["saved"]).start()


@peer_fails
def leaves_its_save_to_an_event_loop():
    def upload():
        asyncio.run_coroutine_threadsafe(asyncio.sleep(2), loop).result(events.LIFE)
        tell("saved")

    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, daemon=True).start()
    returns_on_sigterm()
    threading.Thread(target=upload).start()


def has_a_thread_that_polls(rank):
    def poll():
        for _ in range(events.LIFE):
            threading.Event().wait(1)

    threading.Thread(target=poll).start()
    threading.Thread(target=threading.Event().wait, args=(events.LIFE,)).start()
    returns_on_sigterm()


def watches_a_daemon_child(rank):
    child = multiprocessing.get_context("fork").Process(target=idle, daemon=True)
    child.start()
    # Not join() and is_alive(), which race with the main thread to reap it.
    threading.Thread(
        target=lambda: tell(not select.select([child.sentinel], [], [], 10)[0])
    ).start()


# Errors


def exits_after_an_error(rank):
    try:
        rank == 0 or {}["the key"]
    except KeyError:
        traceback.print_exc()
        sys.exit(3)


def prints_in_its_hook(rank):
    def hook(kind, error, frames):
        tell(os.path.basename(frames.tb_frame.f_code.co_filename))
        traceback.print_exception(kind, error, frames)
        previous(kind, error, frames)

    previous, sys.excepthook = sys.excepthook, hook
    rank == 0 or {}["the key"]


def looks_at_its_error_at_exit(rank):
    names = "last_type", "last_value"
    atexit.register(lambda: tell([repr(getattr(sys, name, None)) for name in names]))
    if os.environ["JOB_END"] == "exit":
        sys.exit(3)
    raise ValueError("the cause")


def reads_its_listed_environment(rank):
    with open("/proc/self/environ") as file:
        listed = file.read().split("\0")
    tell([each for each in listed if each.startswith(("RANK=", "GLOO_SOCKET"))])
