"""start() as a drop-in, and what it leaves of the caller."""

import multiprocessing
import os
import pickle
import sys
from signal import SIGINT, SIGKILL, SIGTERM

import psutil
import pytest

import nccl_spawn

from harness import STOPPING, told, workload_file
from harness.marks import peer, rounds

METHODS = ["spawn", "fork", "forkserver"]
HEAD = """
        import events, nccl_spawn, os, plain, signal, sys, threading
        def waits(rank):
            events.rank = rank
            plain.waits(rank)
"""


@pytest.mark.parametrize(
    ("launcher", "method"), [peer("torch", "fork"), *(("ours", method) for method in METHODS)]
)
def test_the_contract_of_start_processes(spawn, launcher, method):
    job = spawn([sys.executable, workload_file("contract"), launcher, method])
    assert job.end() == 0, job


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("signum", [SIGINT, SIGKILL])
@pytest.mark.cold
def test_every_start_method_stops_cleanly(launch, method, signum):
    job = launch("start", "plain.has_children", options={"start_method": method})
    job.wait_for("ready").signal_group(signum)
    assert job.end(STOPPING) == 128 + signum
    assert job.ranks("finally") == [0, 1]


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.cold
def test_threads_and_atexit_handlers_of_a_rank_finish(launch, method):
    job = launch("start", "plain.works_after_returning", options={"start_method": method})
    assert job.end() == 0
    assert job.ranks("thread") == job.ranks("atexit") == [0, 1]


def test_under_pytest(tmp_path):
    nccl_spawn.start(os.sched_getaffinity, report=tmp_path / "report.json")
    assert '"finished"' in (tmp_path / "report.json").read_text()


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.cold
@rounds(10, 100)
def test_many_jobs_leave_the_caller_as_found(python, method, rounds):
    job = python(f"""
        import nccl_spawn, os, plain, signal, sys
        def facts():
            import psutil, resource, threading
            me = psutil.Process()
            handlers = [signal.getsignal(each) for each in signal.valid_signals()]
            mask = signal.pthread_sigmask(signal.SIG_BLOCK, [])
            threads, limit = threading.active_count(), resource.getrlimit(10)
            return me.num_fds(), threads, me.children(), handlers, mask, limit, dict(os.environ)
        if __name__ == "__main__":
            import subprocess
            other = subprocess.Popen(["sleep", "200"])
            nccl_spawn.start(plain.returns, nprocs=2, start_method={method!r})
            before = facts()
            for _ in range({rounds}):
                nccl_spawn.start(plain.returns, nprocs=2, start_method={method!r})
            assert facts() == before, (facts()[:3], before[:3])
            assert other.poll() is None and "torch" not in sys.modules
            other.kill()
    """)
    assert job.end() == 0, job


def test_jobs_from_several_threads_outlive_the_threads_and_hear_ctrl_c(python):
    job = python(f"""{HEAD}
        if __name__ == "__main__":
            import torch
            from concurrent.futures import ThreadPoolExecutor
            signal.signal(signal.SIGINT, lambda *_: None)
            with ThreadPoolExecutor(2) as pool:
                started = [pool.submit(nccl_spawn.start, waits, (), 2, False) for _ in range(2)]
            events.emit("launched")
            with ThreadPoolExecutor(2) as pool:
                for joined in [pool.submit(each.result().join) for each in started]:
                    events.emit("error", text=str(joined.exception()))
    """)
    job.wait_for("ready", 4).wait_for("launched", 1).signal_group(SIGINT)
    assert job.end(STOPPING) == 0, job
    assert job.ranks("finally") == [0, 0, 1, 1]
    assert {event["text"] for event in job.events("error")} == {
        "process 0 terminated with signal SIGINT"
    }


@pytest.mark.parametrize("method", ["spawn", "fork"])
@pytest.mark.parametrize("signum", [SIGINT, SIGTERM, SIGKILL])
@pytest.mark.cold
def test_nested_jobs(python, method, signum):
    job = python(f"""{HEAD}
        def outer(rank):
            events.rank = 9
            with events.clean_up():
                nccl_spawn.start(waits, nprocs=2, start_method={method!r})
        if __name__ == "__main__":
            nccl_spawn.start(outer)
    """).wait_for("ready")
    job.signal_group(signum)
    assert job.end(STOPPING) == 128 + signum
    assert job.ranks("finally") == [0, 1, 9], job


@pytest.mark.cold
def test_the_callers_sigterm_handler_decides(python):
    job = python(f"""{HEAD}
        def handler(signum, frame, calls=[]):
            calls.append(signum)
            events.emit("handled")
            if len(calls) == 2:
                raise LookupError
        if __name__ == "__main__":
            signal.signal(signal.SIGTERM, handler)
            try:
                nccl_spawn.start(waits, nprocs=2, report="report.json")
            except LookupError:
                events.emit("raised")
    """).wait_for("ready")
    job.signal(SIGTERM)
    job.wait_for("handled", 1).signal(SIGTERM)
    assert job.end(STOPPING) == 0
    names = [event["name"] for event in job.events() if event["name"] not in ("ready", "caught")]
    assert names == ["handled", "handled", "finally", "finally", "raised"]


@pytest.mark.cold
def test_a_child_that_the_caller_has_only_just_forked_can_be_terminated(python):
    job = python(
        """
        import threading, events, forks, nccl_spawn
        def work(rank):
            events.emit("ready")
            events.wait_for("told")
        def beside_the_job():
            events.wait_for("ready")
            forks.signals_its_new_child(-1)
        if __name__ == "__main__":
            threading.Thread(target=beside_the_job).start()
            nccl_spawn.start(work)
    """,
        env={"JOB_SIGNAL": str(int(SIGTERM))},
    )
    assert (job.end(), told(job)) == (0, ["-15"]), job


@pytest.mark.cold
def test_threads_of_the_caller_that_fork_at_once_keep_their_own_signal_masks(python):
    job = python("""
        import logging, os, threading, forks, nccl_spawn
        if __name__ == "__main__":
            # They meet after our hook, and before logging's takes its lock.
            os.register_at_fork(before=threading.Barrier(2, timeout=60).wait)
            nccl_spawn.start(abs)
            forks.forks_with_two_masks()
    """)
    assert (job.end(), job.err) == (0, "")
    assert sorted(told(job)) == [
        "main [1]",
        "main's child [1]",
        "thread [10]",
        "thread's child [10]",
    ]


@pytest.mark.parametrize("hook", ["before", "after_in_parent", "after_in_child"])
@pytest.mark.cold
def test_a_fork_from_within_the_hooks_of_another_leaves_the_signal_mask_as_it_was(python, hook):
    job = python(f"""
        import os, forks, nccl_spawn
        def fork():
            if due and due.pop():
                os.waitpid(os.fork() or os._exit(0), 0)
        if __name__ == "__main__":
            due = []
            os.register_at_fork({hook}=fork)
            nccl_spawn.start(abs)
            due.append(True)
            pid = os.fork()
            forks.tell(forks.blocked())
            os.waitpid(pid or os._exit(0), 0)
    """)
    assert (job.end(), job.err, told(job)) == (0, "", ["[]", "[]"])


@pytest.mark.parametrize("switch", ["enable", "disable"])
@pytest.mark.cold
def test_our_imports_set_off_no_garbage_collection_and_leave_it_as_it_was(python, switch):
    job = python(f"""
        import gc, sys, events, nccl_spawn
        def work(rank):
            events.tell(gc.isenabled())
        def note(phase, facts):
            module = sys.modules.get("nccl_spawn._api.function_job")
            if module and not hasattr(module, "FunctionJob"):
                events.tell("collects")
        if __name__ == "__main__":
            gc.{switch}()
            gc.callbacks.append(note)
            nccl_spawn.start(work)
            events.tell(gc.isenabled())
    """)
    assert (job.end(), told(job)) == (0, ["True", str(switch == "enable")])


def test_an_exception_in_the_caller_gets_out_once_the_job_is_gone(python):
    job = python(f"""{HEAD}
        if __name__ == "__main__":
            signal.signal(signal.SIGALRM, lambda *_: 1 / 0)
            try:
                nccl_spawn.start(waits, nprocs=2)
            except ZeroDivisionError:
                events.emit("raised")
    """).wait_for("ready")
    job.signal(14)
    assert job.end(STOPPING) == 0
    assert [event["name"] for event in job.events()[-3:]] == ["finally", "finally", "raised"]


@pytest.mark.parametrize(
    ("options", "ending", "status", "interrupted"),
    [("", "pass", 0, []), ("", "1 / 0", 1, [0, 1]), ("daemon=True", "pass", 0, [0, 1])],
)
def test_a_job_that_is_never_joined(python, options, ending, status, interrupted):
    job = python(f"""{HEAD}
        if __name__ == "__main__":
            import atexit
            nccl_spawn.start(waits, nprocs=2, join=False, {options})
            events.wait_for("ready", 2)
            atexit.register(events.emit, "exiting")
            {ending}
    """).wait_for("exiting", 1)
    if not interrupted:
        job.release()
    assert job.end(STOPPING) == status
    assert (job.ranks("caught"), job.ranks("finally")) == (interrupted, [0, 1])


@pytest.mark.cold
def test_a_rank_is_contained_while_it_imports_the_main_module(python):
    job = python("""
        import events, nccl_spawn, plain
        if __name__ == "__main__":
            nccl_spawn.start(plain.returns, (b"x" * 2**20,), nprocs=2)
        plain.has_children(0)
    """).wait_for("ready")  # from both at once, though each has a megabyte to read
    job.signal(SIGKILL)
    assert job.end(STOPPING) == 137


def test_a_missing_main_guard_is_one_clear_error(python):
    job = python("import nccl_spawn\nnccl_spawn.start(print, nprocs=2)")
    assert job.end() == 1
    assert job.err.count('under `if __name__ == "__main__":`') == 1, job


@pytest.mark.parametrize(
    ("arguments", "error", "text"),
    [
        ({"nprocs": 0}, ValueError, "nprocs must be from 1 to 4096, not 0"),
        ({"nprocs": 4097}, ValueError, "nprocs must be from 1 to 4096"),
        ({"nprocs": "2"}, TypeError, "nprocs must be a whole number"),
        ({"fn": lambda rank: None}, pickle.PicklingError, "top level of a module"),
        ({"fn": 3}, TypeError, "fn must be callable"),
        ({"args": 3}, TypeError, "args must be a tuple"),
        ({"timeout": -1}, ValueError, "timeout must be a number of seconds"),
        ({"shutdown_timeout": float("nan")}, ValueError, "shutdown_timeout must be"),
        ({"abort_after": "soon"}, ValueError, "abort_after must be"),
        ({"report": "/no/such/folder/report.json"}, ValueError, "cannot write the report"),
        ({"report": "/dev/null"}, ValueError, "not a regular file"),
        ({"start_method": "clone"}, ValueError, "clone"),
    ],
)
def test_bad_input_is_refused_and_leaves_nothing(arguments, error, text):
    multiprocessing.get_context("spawn").Lock()  # starts Python's own resource tracker
    before = psutil.Process().children(recursive=True)
    with pytest.raises(error, match=text):
        nccl_spawn.start(**{"fn": print, **arguments})
    assert psutil.Process().children(recursive=True) == before


def test_on_other_systems_it_warns_and_uses_torchs_launcher(python):
    job = python("""
        import sys, torch.multiprocessing
        sys.platform = "darwin"
        import nccl_spawn
        assert nccl_spawn.should_stop() is False
        nccl_spawn.start(print, ("ran",), start_method="fork")
    """)
    assert (job.end(), job.out) == (0, "0 ran\n")
    assert "only on Linux" in job.err
