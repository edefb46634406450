"""torch.multiprocessing's contract, as checks that torch's own launcher must pass too.

contract.py LAUNCHER METHOD
"""

import logging
import os
import pickle
import signal
import sys
import time

import events


def share(rank, queue, tensor):
    tensor[rank] = rank + 1
    queue.put((rank, os.getpid(), "RANK" in os.environ))


def fail(rank, how, peers):
    if rank == 1:
        how()
    elif peers == "ignores":
        events.idle()
    time.sleep(events.LIFE if peers == "stay" else 0.5)


def peer_ignores_sigterm(rank, barrier):
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    barrier.wait()
    fail(rank, exit_3, "ignores")


def boom():
    raise ValueError("boom")


def exit_3():
    sys.exit(3)


def exit_text():
    sys.exit("some text")


def kill():
    os.kill(os.getpid(), signal.SIGKILL)


def wait_in_turn(rank, turns):
    turns[rank].wait(events.LIFE)


def failure(call):
    try:
        call()
    except Exception as error:
        return error
    raise AssertionError("nothing was raised")


def join_all(context, **options):
    while not context.join(**options):
        pass


def main(launcher, method):
    import torch
    import torch.multiprocessing as mp

    import nccl_spawn

    def start(fn, args, **options):
        function = nccl_spawn.start if launcher == "ours" else mp.start_processes
        return function(fn, args, 2, start_method=method, **options)

    warnings = []
    logger = logging.getLogger("torch.multiprocessing.spawn")
    logger.addFilter(lambda record: warnings.append(record.getMessage()))
    tools = mp.get_context(method)

    queue, tensor = tools.Queue(), torch.zeros(2).share_memory_()
    context = start(share, (queue, tensor), join=False)
    assert isinstance(context, mp.ProcessContext)
    assert sorted([queue.get(), queue.get()]) == [(i, context.pids()[i], False) for i in (0, 1)]
    join_all(context)
    assert tensor.tolist() == [1, 2]
    assert [process.exitcode for process in context.processes] == [0, 0]

    turns = [tools.Event(), tools.Event()]
    context = start(wait_in_turn, (turns,), join=False, daemon=True)
    assert all(process.daemon for process in context.processes)
    assert context.join(timeout=0.01) is False
    assert sorted(context.sentinels.values()) == [0, 1]
    turns[1].set()
    assert context.join() is False
    assert list(context.sentinels.values()) == [0]
    turns[0].set()
    assert context.join() is True
    assert context.join() is True

    context = start(fail, (boom, "stay"), join=False)
    error = failure(lambda: join_all(context))
    assert type(error) is mp.ProcessRaisedException
    assert str(error).startswith("\n\n-- Process 1 terminated with the following error:\nTraceback")
    assert str(error).endswith("ValueError: boom\n")
    assert (error.error_index, getattr(error, "error_pid", None) or error.pid) == (
        1,
        context.pids()[1],
    )
    if launcher == "ours" or torch.__version__ >= (2, 3):
        assert warnings == [f"Terminating process {context.pids()[0]} via signal SIGTERM"]
    assert context.processes[0].exitcode == -signal.SIGTERM
    if launcher == "ours" or hasattr(context, "error_files"):
        with open(context.error_files[1], "rb") as file:
            assert str(error).endswith(pickle.load(file))
    if launcher == "ours" or hasattr(context, "error_queues"):
        assert context.error_queues[0].empty()

    for how, code, name, text in [
        (exit_3, 3, None, "exit code 3"),
        (exit_text, 1, None, "exit code 1"),
        (kill, -9, "SIGKILL", "signal SIGKILL"),
    ]:
        error = pickle.loads(pickle.dumps(failure(lambda how=how: start(fail, (how, "stay")))))
        assert type(error) is mp.ProcessExitedException
        assert str(error) == f"process 1 terminated with {text}"
        assert (error.error_index, error.exit_code, error.signal_name) == (1, code, name)

    if launcher == "ours" or torch.__version__ >= (2, 6):
        warnings.clear()
        context = start(fail, (exit_3, "leave"), join=False)
        assert failure(lambda: join_all(context, grace_period=60)).exit_code == 3
        assert (warnings, context.processes[0].exitcode) == ([], 0)

        barrier = tools.Barrier(2)
        context = start(peer_ignores_sigterm, (barrier,), join=False)
        context.processes[1].join()
        assert context.processes[0].is_alive()
        assert failure(lambda: join_all(context, grace_period=0.5)).exit_code == 3
        pid = context.pids()[0]
        assert warnings == [
            f"Terminating process {pid} via signal SIGTERM",
            f"Unable to shutdown process {pid} via SIGTERM , forcefully exiting via SIGKILL",
        ]


if __name__ == "__main__":
    signal.alarm(events.LIFE)
    main(*sys.argv[1:])
