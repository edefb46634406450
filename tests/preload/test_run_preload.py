"""run(preload=)."""

import json
import sys
from signal import SIGINT, SIGKILL, SIGTERM

import pytest

import nccl_spawn

from harness import STOPPING, told


def test_one_import_serves_many_calls_whose_ranks_are_fresh(python, write):
    write("import events; events.emit('imported'); seen = []; value = 1", "heavy.py")
    job = python("""
        import json, multiprocessing, os, pathlib, nccl_spawn, torch, torch.distributed as dist

        def work(rank, queue, tensors):
            import heavy
            heavy.seen.append(rank)
            dist.init_process_group("gloo")
            dist.all_reduce(total := torch.ones(1))
            queue.put(rank)
            for each in tensors:
                each[rank] += 1
            facts = len(heavy.seen), total.item(), heavy.value, os.environ.get("LEVEL")
            return facts, torch.rand(1).item()

        def call():
            results = nccl_spawn.run(work, (queue, tensors), 2, preload=["torch", "heavy"])
            print(json.dumps(results))
            assert {queue.get(timeout=60), queue.get(timeout=60)} == {0, 1}

        queue, tensors = multiprocessing.get_context("spawn").Queue(), torch.zeros(40, 2).unbind()
        tensors = [each.clone() for each in tensors]  # more descriptors than one message holds
        call(), call()
        os.environ["LEVEL"] = "high"
        call()
        with open(pathlib.Path(__file__).with_name("heavy.py"), "a") as file:
            file.write("; value = 22")
        call()
        assert all(each.tolist() == [4, 4] for each in tensors)
    """)
    assert (job.end(), job.err) == (0, ""), job
    calls = [json.loads(line) for line in job.out.splitlines()]
    expected = [[1, 2, 1, None]] * 2 + [[1, 2, 1, "high"], [1, 2, 22, "high"]]
    assert [[facts for facts, _ in call] for call in calls] == [[each] * 2 for each in expected]
    assert len({number for call in calls for _, number in call}) == 8
    assert len(job.events("imported")) == 3


def test_calls_from_threads_and_a_call_after_a_crash_and_after_the_warm_process_died(python):
    job = python("""
        import os, signal, nccl_spawn, psutil, events
        from concurrent.futures import ThreadPoolExecutor

        def call(work, modules=("json",)):
            return nccl_spawn.run(work, nprocs=2, preload=modules)

        with ThreadPoolExecutor(4) as pool:
            lists = [["json"], ["csv"]] * 4
            print(set(map(tuple, pool.map(lambda modules: call(abs, modules), lists))))
        try:
            call(lambda rank: rank and os.kill(os.getpid(), signal.SIGSEGV))
        except Exception as error:
            print(error)
        warm = psutil.Process(call(lambda rank: os.getppid())[0])
        warm.kill()
        events.wait(lambda: warm.status() == "zombie")
        print(call(abs))
    """)
    assert job.end() == 0, job
    assert job.out.splitlines() == [
        "{(0, 1)}",
        "process 1 terminated with signal SIGSEGV",
        "[0, 1]",
    ]


@pytest.mark.parametrize("signum", [SIGKILL, SIGINT])
@pytest.mark.parametrize("moment", ["importing", "running", "idle"])
def test_the_warm_process_ends_with_its_caller(python, write, moment, signum):
    module = f"""
        import events, subprocess
        subprocess.run(["setsid", "-f", "sleep", "200"])
        if {moment == "importing"}:
            events.emit("ready")
            events.block_in_native_code()
    """
    write(module, "heavy.py")
    job = python(f"""
        import events, nccl_spawn

        def work(rank):
            if {moment == "running"}:
                events.emit("ready")
                events.idle()

        nccl_spawn.run(work, preload=["heavy"])
        events.emit("ready")
        events.idle()
    """)
    job.wait_for("ready", 1).signal(signum)
    assert job.end(STOPPING) == 128 + signum


def test_the_timeout_covers_the_import(python, write):
    write("import events; events.idle()", "heavy.py")
    job = python("import nccl_spawn; nccl_spawn.run(abs, preload=['heavy'], timeout=1)")
    assert job.end() == 1
    assert "TimeoutError: the job was stopped at its timeout of 1 s" in job.err


@pytest.mark.parametrize(
    ("module", "words"),
    [
        ("import nowhere", "importing heavy failed: ModuleNotFoundError"),
        ("import os; os._exit(3)", "the process behind it has died"),
        ("import events, threading; threading.Thread(target=events.idle).start()", "threads"),
    ],
)
def test_an_import_that_cannot_be_forked_is_refused(python, write, module, words):
    write(module, "heavy.py")
    job = python("import nccl_spawn; nccl_spawn.run(print, preload=['heavy'])")
    assert (job.end(STOPPING), job.out) == (1, "")
    assert "preload is refused: " in job.err and words in job.err


@pytest.mark.parametrize("preload", ["torch", [1], None])
def test_preload_takes_a_list_of_names(preload):
    with pytest.raises(TypeError, match="a list of names"):
        nccl_spawn.run(abs, preload=preload)


@pytest.mark.parametrize("entry", ["run", "flag"])
def test_each_rank_reads_a_preloaded_file_for_itself(python, spawn, write, entry):
    write("file = open(__file__, 'rb', buffering=0); file.seek(7)", "opens.py")
    check = "import opens; assert opens.file.read(4) == b'open'"
    if entry == "run":
        call = f"nccl_spawn.run(lambda rank: exec({check!r}), nprocs=2, preload=['opens'])"
        job = python(f"import nccl_spawn; {call}")
    else:
        flags = "--nproc-per-node=2", "--preload=opens"
        job = spawn([sys.executable, "-m", "nccl_spawn", *flags, write(check, "reads.py")])
    assert job.end() == 0, job


def test_a_rank_has_what_the_caller_would_pass_on_now(python, write):
    write("import events; events.emit('imported')", "heavy.py")
    job = python("""
        import events, os, resource, signal, nccl_spawn

        def facts(rank=0):
            os.umask(umask := os.umask(0))
            limit, hup = resource.getrlimit(resource.RLIMIT_STACK), signal.getsignal(signal.SIGHUP)
            return umask, os.sched_getaffinity(0), os.nice(0), limit, hup

        def compare():
            assert nccl_spawn.run(facts, nprocs=2, preload=["heavy"]) == [facts()] * 2
            events.tell(len(events.read("imported")))

        cpus = os.sched_getaffinity(0)
        for umask, chosen in [(0o022, {min(cpus)}), (0o077, cpus), (0o022, {max(cpus)})]:
            os.umask(umask), os.sched_setaffinity(0, chosen)
            compare()
        os.nice(1), compare()
        resource.setrlimit(resource.RLIMIT_STACK, (4 << 20, 4 << 20)), compare()
        signal.signal(signal.SIGHUP, signal.SIG_IGN), compare()
    """)
    assert (job.end(), told(job)) == (0, list("111234")), job


def test_a_signal_to_every_pid_does_not_lose_the_ranks_statuses(python):
    job = python("""
        import events, nccl_spawn, os, signal

        def work(rank):
            signal.signal(signal.SIGTERM, lambda *_: events.emit("signal"))
            events.emit("ready")
            events.gate()
            os._exit(7)

        try:
            nccl_spawn.run(work, preload=["json"])
        except Exception as error:
            events.tell(error)
    """).wait_for("ready", 1)
    job.send(SIGTERM, job.matching("nccl_spawn preload") + job.matching("nccl_spawn rank"))
    job.wait_for("signal", 1).release()
    assert (job.end(), told(job)) == (0, ["process 0 terminated with exit code 7"]), job


@pytest.mark.cold
@pytest.mark.parametrize("holder", ["global LOG; LOG = file", "json.JSONEncoder.log = file"])
def test_a_file_that_is_left_open_is_closed_as_without_a_preload(python, holder):
    job = python(f"""
        import gzip, json, nccl_spawn

        def work(rank):
            file = gzip.open("log.gz", "wb")
            file.write(b"kept")
            {holder}

        nccl_spawn.run(work, preload=["json"])
        print(gzip.open("log.gz").read())
    """)
    assert (job.end(), job.out) == (0, "b'kept'\n"), job
