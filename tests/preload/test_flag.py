"""--preload."""

from signal import SIGINT, SIGKILL, SIGTERM

import pytest

from harness import STOPPING, told


def test_ranks_share_one_import_but_not_their_random_state_and_exit_normally(cli, write):
    write("import events, numpy.random, random, torch; events.emit('imported')", "heavy.py")
    job = cli(
        """
        import atexit, ddp, events, numpy, os, random, torch
        events.rank = int(os.environ["RANK"])
        ddp.init()
        events.emit("drew", draws=[random.random(), numpy.random.rand(), torch.rand(1).item()])
        atexit.register(events.emit, "atexit")
        unclosed = open(f"data{events.rank}", "w")
        unclosed.write("kept")
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1" or not ddp.total()
        """,
        "--preload=heavy",
        "--max-restarts=1",
    )
    assert job.end() == 0, job
    assert len(job.events("imported")) == 1
    assert job.ranks("drew") == [0, 0, 1, 1]
    assert len({draw for event in job.events("drew") for draw in event["draws"]}) == 12
    assert job.ranks("atexit")[-2:] == [1, 1]
    assert (job.folder / "data1").read_text() == "kept"


@pytest.mark.parametrize("where", ["in the script", "in the import"])
@pytest.mark.parametrize("holder", ["finalizer", "generator"])
def test_what_a_preloaded_module_holds_is_finalized(cli, write, holder, where):
    line = f"unwritten.hold('{holder}')"
    write(f"import unwritten; {line * (where == 'in the import')}", "heavy.py")
    job = cli(f"import unwritten; {line * (where == 'in the script')}", "--preload=heavy")
    assert job.end() == 0, job
    assert (job.folder / "data1").read_text() == "kept"


def test_a_restart_imports_again_only_after_a_preloaded_file_has_changed(cli, write):
    text = "import events; events.emit('imported'); VALUE = '{}'"
    write(text.format("old"), "heavy.py")
    job = cli(
        """
        import events, habits, heavy, os
        habits.tell(heavy.VALUE)
        if os.environ["TORCHELASTIC_RESTART_COUNT"] == "1":
            events.emit("ready")
            events.gate()
        assert heavy.VALUE != "old"
        """,
        *("--preload=heavy", "--max-restarts=2", "--nproc-per-node=1"),
    ).wait_for("ready", 1)
    write(text.format("edited"), "heavy.py")
    job.release()
    assert (job.end(), told(job)) == (0, ["old", "old", "edited"]), job
    assert len(job.events("imported")) == 2
    assert "heavy.py has changed; preloading again" in job.err


@pytest.mark.parametrize("signum", [SIGINT, SIGKILL])
def test_forked_ranks_stop_like_any_others(launch, signum):
    job = launch("cli", "plain.has_children", flags=["--preload=json,decimal"]).wait_for("ready")
    job.signal_group(signum)
    assert job.end(STOPPING) == 128 + signum
    assert job.ranks("finally") == [0, 1]


@pytest.mark.parametrize("signum", [SIGINT, SIGKILL])
def test_a_stop_during_the_import_leaves_nothing(cli, write, signum):
    write("import events, plain; plain.start_children(); events.block_in_native_code()", "heavy.py")
    job = cli("", "--preload=heavy").wait_for("ready", 1)
    job.signal_group(signum)
    assert job.end(STOPPING) == 128 + signum


@pytest.mark.parametrize(
    ("code", "reason"),
    [
        (
            "import threading, time; threading.Thread(target=time.sleep, args=(99,)).start()",
            "threads",
        ),
        (
            "import torch; torch.set_num_threads(2); torch.ones(10**7).sum()",
            "parallel torch operation",
        ),
        pytest.param("import torch; torch.cuda.init()", "initialised CUDA", marks=pytest.mark.sim),
    ],
)
def test_an_import_that_makes_a_fork_unsafe_is_refused(cli, write, request, code, reason):
    write(code, "heavy.py")
    env = request.getfixturevalue("sim") if "CUDA" in reason else {}
    job = cli("print('ran')", "--preload=heavy", env=env)
    assert (job.end(), job.out) == (2, ""), job
    assert reason in job.err


def test_ranks_are_the_supervisors_children_and_a_restart_replaces_a_dead_server(cli):
    script = """
        import events, os
        events.emit("ready", parent=os.getppid())
        events.gate()
        assert os.environ["TORCHELASTIC_RESTART_COUNT"] == "1"
    """
    job = cli(script, "--preload=json", "--max-restarts=1").wait_for("ready")
    job.send(SIGKILL, job.matching("nccl_spawn preload"))
    job.until(lambda: not job.matching("nccl_spawn preload"), "the server's end")
    job.release()
    assert job.end() == 0, job
    assert [each["parent"] for each in job.events("ready")] == [job.pid] * 4


@pytest.mark.parametrize(
    ("flags", "advice"),
    [([], "slow,slow.lazy"), (["--preload=slow,json"], "slow,json,slow.lazy")],
)
def test_the_first_restart_names_the_libraries_that_are_worth_preloading(cli, write, flags, advice):
    slowly = "import time; time.sleep(0.4); from {} import {}"
    write(slowly.format(".", "part"), "site-packages/slow/__init__.py")
    write(slowly.format(".", "other"), "site-packages/slow/lazy.py")
    write("", "site-packages/slow/part.py")
    write("", "site-packages/slow/other.py")
    own = write(slowly.format("slow", "part"), "model.py")
    script = "import model, decimal, slow.lazy; raise ValueError"
    env = {"PYTHONPATH": str(own.parent / "site-packages")}
    job = cli(script, "--max-restarts=2", "--nproc-per-node=1", *flags, env=env)
    assert (job.end(), job.err.count("--preload")) == (1, 1), job
    assert f" --preload {advice} would" in job.err


def test_a_restart_with_no_slow_import_gives_no_advice(cli):
    job = cli("import errno; raise ValueError", "--max-restarts=1")
    assert (job.end(), "restart 1" in job.err, "--preload" in job.err) == (1, True, False), job


@pytest.mark.cold
@pytest.mark.parametrize("status", [0, 3])
def test_a_rank_runs_the_native_exit_handlers_of_all_that_was_preloaded(cli, write, status):
    leaves = """
        import ctypes
        libc = ctypes.CDLL(None)
        libc.strdup.restype = ctypes.c_void_p
        def at_exit(text):
            libc["__cxa_atexit"](libc.puts, ctypes.c_void_p(libc.strdup(text)), None)
    """
    write(leaves, "native.py")
    write("import native; native.at_exit(b'early')", "early.py")
    write("import native; native.at_exit(b'late')", "late.py")
    script = f"import native; native.at_exit(b'own'); raise SystemExit({status})"
    job = cli(script, "--preload=early,torch,late", "--nproc-per-node=1")
    assert (job.end(), job.out.split()) == (status, ["own", "late", "early"]), job


def test_timing_the_imports_leaves_a_lazy_module_unloaded(cli, write):
    write("print('loaded')", "lazy.py")
    write("", "other.py")
    script = """
        import importlib.util as util, sys
        spec = util.find_spec("lazy")
        sys.modules["lazy"] = module = util.module_from_spec(spec)
        util.LazyLoader(spec.loader).exec_module(module)
        import other
    """
    job = cli(script, "--max-restarts=1")
    assert (job.end(), job.out) == (0, ""), job


@pytest.mark.sim
@pytest.mark.cold
@pytest.mark.parametrize("flags", [[], ["--preload=torch,torch._dynamo"]])
def test_triton_reports_no_leaks_at_the_exit(cli, flags):
    """It can fail only where Triton is built with nanobind, as with torch 2.16."""
    job = cli("import torch._dynamo, events; events.emit('ready'); events.idle()", *flags)
    job.wait_for("ready").signal(SIGTERM)
    assert (job.end(STOPPING), "leaked" in job.err) == (143, False), job
