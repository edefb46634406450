"""run(), from a test, from `python -c` and from a notebook."""

import multiprocessing
import sys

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


@pytest.mark.parametrize(
    "check",
    [
        "the_ranks_own_exception_is_the_cause_where_it_can_be_pickled",
        "captured_tensors_are_copies_and_arguments_and_shared_ones_are_shared",
        "tensors_of_the_newer_types_go_there_and_back",
        "a_cell_keeps_its_name_and_its_source",
    ],
)
def test_that(python, check):
    job = python(f"import callers; callers.{check}()")
    assert job.end() == 0, job


def test_an_exit_handler_that_a_stop_cuts_short_prints_no_traceback(python):
    job = python("""
        import atexit, events, nccl_spawn

        def work(rank):
            if rank == 0:
                return atexit.register(lambda: (events.emit("exiting"), events.idle())) and None
            events.wait_for("exiting")
            raise ValueError("the cause")

        nccl_spawn.run(work, nprocs=2)
    """)
    assert job.end() == 1
    assert "the cause" in job.err and "Exception ignored" not in job.err, job


def test_a_scripts_classes_reach_loader_workers_and_peers_and_come_back(python):
    job = python("""
        import dataclasses, nccl_spawn, torch, torch.distributed as dist

        @dataclasses.dataclass
        class Row:
            number: int
            def scaled(self):
                return self.number * SCALE

        class Rows(torch.utils.data.Dataset):
            __len__ = lambda self: 2
            __getitem__ = lambda self, index: Row(index)

        last = lambda batch: batch[-1]

        def work(rank):
            loader = torch.utils.data.DataLoader(Rows(), 2, num_workers=1, collate_fn=last)
            [row] = loader
            dist.init_process_group("gloo")
            dist.all_gather_object(rows := [None], row)
            return rows[0]

        SCALE = 1
        [row] = nccl_spawn.run(work)
        SCALE = 5  # the caller's class must still have its own methods
        print(type(row) is Row, row.scaled())
    """)
    assert (job.end(), job.out) == (0, "True 5\n"), job


def test_under_pytest_with_importlib_skips_and_xfails_carry_over(run_pytest):
    suite = """
        import events, nccl_spawn, pytest

        def double(rank):
            return 2 * rank

        def test_passes():
            assert nccl_spawn.run(double, nprocs=2) == [0, 2]

        def test_skips():
            nccl_spawn.run(lambda rank: pytest.skip("not here"), nprocs=2)

        def test_xfails():
            nccl_spawn.run(lambda rank: pytest.xfail("known"))

        def skips_or_fails(rank):
            if rank == 0:
                events.wait_for("ready")
                pytest.skip("not here")
            try:
                events.emit("ready")
                events.idle()
            finally:
                assert rank == 7

        def test_fails():
            nccl_spawn.run(skips_or_fails, nprocs=2)
    """
    job = run_pytest(suite, "--import-mode=importlib")
    assert job.end() == 1
    assert "1 failed, 1 passed, 1 skipped, 1 xfailed" in job.out, job
    assert "assert 1 == 7" in job.out


@pytest.mark.parametrize("method", ["spawn", "fork"])
def test_start_gives_the_ranks_own_exception_too(python, method):
    job = python(f"""
        import nccl_spawn, torch

        class TooBig(torch.cuda.OutOfMemoryError):
            def __init__(self, wanted, free):
                super().__init__(f"{{wanted}} of {{free}}")
                self.wanted = wanted

        def fail(rank):
            raise TooBig(3, 2)

        if __name__ == "__main__":
            try:
                nccl_spawn.start(fail, start_method={method!r})
            except torch.multiprocessing.ProcessRaisedException as error:
                print(type(error.__cause__) is TooBig, error.__cause__, error.__cause__.wanted)
    """)
    assert (job.end(), job.out) == (0, "True 3 of 2 3\n"), job


@pytest.mark.parametrize("form", ["-c", "a script with no guard"])
@pytest.mark.cold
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


@pytest.mark.sim
@pytest.mark.cold
def test_a_captured_gpu_tensor_is_a_copy(python, sim):
    code = """
        import nccl_spawn, torch
        tensor = torch.arange(3.0).cuda()
        print(nccl_spawn.run(lambda rank: (tensor.is_cuda, tensor.cpu().tolist())))
    """
    job = python(code, env=sim)
    assert (job.end(), job.out) == (0, "[(True, [0.0, 1.0, 2.0])]\n"), job


@pytest.mark.cold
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
        waiting = "import plain; nccl_spawn.run(plain.has_children, nprocs=2, shutdown_timeout=8)"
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
