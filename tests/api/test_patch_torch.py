"""patch_torch(). Its tests with Lightning and Accelerate are in test_clients.py."""


def test_both_launchers_become_ours_also_where_they_were_imported_by_name(python):
    job = python("""
        import inspect, nccl_spawn, psutil
        from torch.multiprocessing import spawn, start_processes

        def tell(rank):
            print("nccl_spawn rank" in " ".join(psutil.Process().cmdline()), flush=True)

        if __name__ == "__main__":
            before = inspect.signature(start_processes)
            start_processes(tell, start_method="fork")
            nccl_spawn.patch_torch()
            nccl_spawn.patch_torch()
            spawn(tell)
            context = start_processes(tell, join=False, start_method="fork")
            while not context.join():
                pass
            assert inspect.signature(start_processes) == before
    """)
    assert (job.end(), job.out.split()) == (0, ["False", "True", "True"]), job


def test_pytest_has_a_flag_for_it(run_pytest):
    suite = """
        import subprocess
        from torch.multiprocessing import start_processes

        def test_it():
            leak = lambda rank: subprocess.run(["setsid", "-f", "sleep", "200"])
            start_processes(leak, start_method="fork")
    """
    job = run_pytest(suite, "--nccl-spawn-patch-torch")
    assert job.end() == 0, job
    assert "ended what the job left behind" in job.out
