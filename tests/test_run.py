"""run(), from a test, from `python -c` and from a notebook."""

import multiprocessing
import sys
import threading

import pytest

import nccl_spawn


def test_a_closure_gets_a_group_and_its_large_results_outlive_the_ranks(monkeypatch):
    import torch
    import torch.distributed as dist

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    size = 20_000_000

    def work(rank, offset):
        dist.init_process_group("gloo")
        dist.all_reduce(tensor := torch.full((size,), rank + offset))
        return rank, tensor, torch.ones(2).share_memory_()

    results = nccl_spawn.run(work, (1.0,), nprocs=2)
    assert [rank for rank, _, _ in results] == [0, 1]
    assert all(
        big.shape == (size,) and big.eq(3).all() and shared.sum() == 2 for _, big, shared in results
    )


def test_arguments_may_be_queues():
    queue = multiprocessing.get_context("spawn").Queue()
    assert nccl_spawn.run(lambda rank, queue: queue.put("sent"), (queue,)) == [None]
    assert queue.get(timeout=60) == "sent"


def test_the_ranks_own_exception_is_the_cause_where_it_can_be_pickled():
    from torch.multiprocessing import ProcessRaisedException

    def fail(rank, make):
        raise KeyError(make())

    with pytest.raises(ProcessRaisedException) as caught:
        nccl_spawn.run(fail, (lambda: "key",))
    assert repr(caught.value.__cause__) == "KeyError('key')"
    with pytest.raises(ProcessRaisedException, match="KeyError") as caught:
        nccl_spawn.run(fail, (lambda: threading.Lock(),))
    assert caught.value.__cause__ is None
    with pytest.raises(ProcessRaisedException, match="result cannot be pickled"):
        nccl_spawn.run(lambda rank: threading.Lock())


@pytest.mark.parametrize("form", ["-c", "a script with no guard"])
def test_it_needs_no_main_module(spawn, write, form):
    code = "import nccl_spawn, os; print(nccl_spawn.run(lambda rank: os.environ['RANK'], nprocs=2))"
    job = spawn([sys.executable, *(["-c", code] if form == "-c" else [write(code)])])
    assert (job.end(), job.out, job.err) == (0, "['0', '1']\n", "")


@pytest.mark.sim
def test_gpu_tensors_come_back_on_the_cpu(python, sim):
    code = """
        import nccl_spawn, torch
        [result] = nccl_spawn.run(lambda rank: torch.arange(3.0).cuda())
        print(result.device, result.tolist(), torch.cuda.is_initialized())
    """
    job = python(code, env=sim)
    assert (job.end(), job.out) == (0, "cpu [0.0, 1.0, 2.0] False\n"), job


def test_in_a_jupyter_kernel_with_an_interrupt_and_a_restart(python, tmp_path):
    pytest.importorskip("ipykernel")
    job = python("""
        import events, psutil, time
        from jupyter_client.manager import start_new_kernel

        def run(code):
            return client.execute_interactive(code, timeout=100)["content"]

        def ranks():
            return [e for e in psutil.Process().parent().children(True) if e.status() != "zombie"
                    and (e.name() == "sleep" or "nccl_spawn rank" in " ".join(e.cmdline()))]

        manager, client = start_new_kernel()
        waiting = "import plain; nccl_spawn.run(plain.has_children, nprocs=2)"
        try:
            run("import nccl_spawn; n = 5; print(nccl_spawn.run(lambda r: r + n, nprocs=2))")
            client.execute(waiting)
            events.wait_for("ready", 2)
            manager.interrupt_kernel()
            assert client.get_shell_msg(timeout=24)["content"]["ename"] == "KeyboardInterrupt"
            assert not ranks()
            client.execute(waiting, stop_on_error=False)
            events.wait_for("ready", 4)
            manager.restart_kernel(now=True)
            events.emit("restarted")
            events.gate()
        finally:
            manager.shutdown_kernel(now=True)
    """)
    job.wait_for("restarted", 1)
    job.until(lambda: not job.matching("nccl_spawn") and not job.matching("sleep"), "the sweep", 24)
    job.release()
    assert job.end() == 0, job
    assert "[5, 6]" in job.out
    assert len(job.events("finally")) >= 2
