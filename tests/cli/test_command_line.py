"""Flags, variables, restarts and ports."""

import json
import socket
import sys
from signal import SIGKILL, SIGTERM

import psutil
import pytest

from harness import CLI, STOPPING, TORCHRUN, free_port
from harness.marks import TORCH, peer

PROBE = """
    import json, multiprocessing, os, sys
    facts = {
        "argv": sys.argv, "path": sys.path[0], "file": __file__, "name": __name__,
        "spec": __spec__ and __spec__.name, "main": vars(sys.modules["__main__"]) is globals(),
        "method": multiprocessing.get_start_method(True), "torch": "torch" in sys.modules,
        "unbuffered": sys.stdout.write_through, "names": sorted(globals()), "env": dict(os.environ),
    }
    with open(f"rank{os.environ['RANK']}.json", "w") as file:
        json.dump(facts, file)
"""
# Rank 0 hosts the store, there is no agent to configure, and wrapped ranks must find us.
DIFFERENT = {
    *("TORCHELASTIC_USE_AGENT_STORE", "TORCHELASTIC_SIGNALS_TO_HANDLE", "NCCL_SPAWN_JOB"),
    *("JOB_EVENTS", "JOB_PORT", "NCCL_SIM_DIR"),  # the harness's own
}
CHOSEN = {"MASTER_ADDR", "MASTER_PORT", "TORCHELASTIC_RUN_ID"}


@pytest.mark.cold
@pytest.mark.parametrize("form", ["script", *map(peer, ["module", "folder", "fixed"])])
def test_ranks_see_what_they_see_under_torchrun(spawn, write, tmp_path, form):
    if TORCH < (2, 13):
        pytest.skip("follows the torchrun of torch 2.13 and later")
    script, main = write(PROBE, "code/probe.py"), write(PROBE, "code/__main__.py")
    fixed = ["--master_port", free_port(), "--master-addr=localhost", "--rdzv-id=x", "--role", "a"]
    start = {
        "script": ["../code/probe.py"],
        "module": ["-m", "probe"],
        "folder": [main.parent],
        "fixed": [*fixed, "--max_restarts=3", script],
    }[form]
    seen = []
    for launcher in (CLI, TORCHRUN):
        env = {"PYTHONPATH": str(script.parent), "PET_NPROC_PER_NODE": "2", "OMP_NUM_THREADS": None}
        job = spawn([*launcher, *start, "--nnodes", "-m", "a b", ""], env=env)
        assert job.end() == 0, job
        text = (job.folder / "rank1.json").read_text().replace(str(job.folder), "CWD")
        seen.append(facts := json.loads(text))
        for name in ["TORCHELASTIC_ERROR_FILE", *(CHOSEN if form != "fixed" else ())]:
            facts["env"][name] = bool(facts["env"][name])
        for name in DIFFERENT:
            facts["env"].pop(name, None)
    assert seen[0] == seen[1]


def test_everything_after_the_script_is_passed_on_untouched(spawn, write):
    arguments = ["--", "--r", "--help", "-t", "--nproc-per-node", "--"]
    job = spawn(
        [*CLI, "--nproc", "1", "-r", "0", write("import sys; print(sys.argv[1:])"), *arguments]
    )
    assert (job.end(), job.out) == (0, f"{arguments}\n")


def test_every_flag_of_torchrun_works_or_is_refused_by_name(monkeypatch):
    from torch.distributed.run import get_args_parser

    from nccl_spawn._cli import flags

    for action in get_args_parser()._actions[1:]:
        for option in action.option_strings:
            try:
                parsed, _ = flags.parse([option, *["1"] * (action.nargs != 0), "script.py"])
            except ValueError as error:
                assert f"torchrun's --{action.dest.replace('_', '-')} is not supported" in str(
                    error
                )
            else:
                assert getattr(parsed, action.dest)
        with monkeypatch.context() as patch:
            patch.setenv(variable := f"PET_{action.dest.upper()}", "1")
            argv = ["--nnodes=2"] * (action.dest == "node_rank") + ["x.py"]
            try:
                assert not action.option_strings or getattr(flags.parse(argv)[0], action.dest)
            except ValueError as error:
                assert variable in str(error)


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "no script"),
        (["missing.py"], "cannot read the script missing.py: no such file"),
        (["--no-python", "no-such-program"], "cannot run no-such-program"),
        (["--wrap"], "no command"),
        (["run.sh"], "run.sh is no Python script"),
        (["sleep", "1"], "sleep is no Python script"),
        (["--no-python", "-m", "true"], "cannot go with -m"),
        *(
            ([*flags.split(), __file__], text)
            for flags, text in {
                "--frobnicate": "--frobnicate",
                "--nproc-per-node 0": "from 1 to 4096",
                "--nproc-per-node 5000": "from 1 to 4096",
                "--nproc-per-node many": "a number, gpu, cpu or auto",
                "--nproc-per-node gpu": "finds no GPU",
                "--nproc-per-node=": "--nproc-per-node is empty",
                "--nnodes=": "--nnodes is empty",
                "--max_restarts=": "--max-restarts is empty",
                f"--nproc-per-node {'9' * 5000}": "from 1 to 4096",
                f"--nnodes {'9' * 5000}": "--nnodes must be",
                f"--master-port {'9' * 5000}": "--master-port must be",
                "--timeout -1": "--timeout must be a number of seconds",
                "--shutdown_timeout x": "--shutdown-timeout must be",
                "--max-restarts -1": "--max-restarts must be",
                "--nnodes 3:2": "--nnodes must be",
                "--nnodes 1:2": "needs --rdzv-backend c10d",
                "--nnodes 2 --node-rank 2": "--node-rank must be",
                "--nnodes 2 --standalone": "is for one node",
                "--master-port 70000": "--master-port must be",
                "--rdzv-backend etcd": "use static or c10d",
                "--rdzv-endpoint host": "needs a port",
                "--rdzv-conf timeout": "KEY=VALUE",
                "--tee 4": "--tee must be",
                "--local-ranks-filter a": "--local-ranks-filter must be",
                "--log-dir /proc/logs": "cannot write logs to /proc/logs",
                "--report /proc/report.json": "cannot write the report",
                "--start-method thread": "can only be spawn or fork or forkserver",
                "--logs_specs mine": "--logs-specs can only be default",
                "--signals-to-handle SIGKILL": "--signals-to-handle takes",
                "--virtual-local-rank --nproc-per-node 2": "needs 2 devices",
                "--numa-binding near": "--numa-binding takes node, socket",
                "--wrap --nproc-per-node 2": "--nproc-per-node cannot go with --wrap",
                "--wrap": "Put `python` before a script",
                "--preload no_such_module": "No module named 'no_such_module'",
            }.items()
        ),
    ],
)
def test_bad_usage_is_one_line_and_status_2(spawn, arguments, text):
    job = spawn([*CLI, *arguments], env={"CUDA_VISIBLE_DEVICES": ""})
    assert job.end() == 2, job
    assert text in job.err
    assert job.err.count("\n") == 1


def test_a_flag_that_cannot_apply_is_named(cli):
    job = cli("", "--standalone", "--master-port=1")
    assert (job.end(), job.err) == (
        0,
        "nccl_spawn: warning: --master-port has no effect with --standalone\n",
    )


def test_help_leads_with_the_common_flags(spawn):
    job = spawn([*CLI, "--help"])
    assert job.end() == 0
    assert (
        job.out.index("--nproc-per-node") < job.out.index("--timeout") < job.out.index("--nnodes")
    )


@pytest.mark.parametrize("count", ["cpu", "auto"])
def test_one_rank_per_cpu(spawn, count):
    argv = [*CLI, "--nproc-per-node", count, "--no-python", "printenv", "WORLD_SIZE"]
    job, cpus = spawn(argv, env={"CUDA_VISIBLE_DEVICES": ""}), len(psutil.Process().cpu_affinity())
    assert (job.end(), job.out.split()) == (0, [str(cpus)] * cpus)


@pytest.mark.sim
def test_one_rank_per_gpu(spawn, sim):
    argv = [*CLI, "--nproc-per-node=gpu", "--no-python", "printenv", "WORLD_SIZE"]
    job = spawn(argv, env={**sim, "NCCL_SIM_DEVICES": "3"})
    assert (job.end(), job.out.split()) == (0, ["3"] * 3)


@pytest.mark.cold
def test_the_supervisor_has_no_torch_and_the_script_configures_its_own(cli):
    job = cli("""
        import events, os
        os.environ["OMP_NUM_THREADS"] = os.environ["MKL_NUM_THREADS"] = "2"
        import torch
        events.emit("ready", threads=torch.get_num_threads())
        events.gate()
    """).wait_for("ready")
    assert not [each for each in psutil.Process(job.pid).memory_maps() if "libtorch" in each.path]
    assert job.events("ready")[0]["threads"] == min(2, psutil.cpu_count(logical=False))


def test_a_script_can_spawn_its_own_functions(cli):
    job = cli("""
        import multiprocessing
        def square(number):
            return number * number
        if __name__ == "__main__":
            with multiprocessing.get_context("spawn").Pool(1) as pool:
                print(pool.map(square, [3]))
    """)
    assert (job.end(), job.out.count("[9]"), job.err) == (0, 2, "")


def test_the_exit_status_is_the_failing_ranks_own(launch, spawn):
    job = launch("cli", "plain.exits")
    job.release()
    assert job.end() == 7
    job = spawn(
        [
            *CLI,
            "--nproc-per-node=2",
            "--no-python",
            "sh",
            "-c",
            "[ $RANK = 0 ] || exit 9; sleep 100",
        ]
    )
    assert job.end(STOPPING) == 9


@pytest.mark.parametrize("flags", [[], ["--preload=torch"]])
def test_a_restart_waits_for_the_old_tree_and_has_a_fresh_store(cli, flags):
    job = cli(
        """
        import ddp, events, os, psutil, subprocess, torch.distributed as dist
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        left = [each for each in os.listdir() if each.isdigit() and psutil.pid_exists(int(each))]
        ddp.init()
        visits = dist.distributed_c10d._get_default_store().add(f"visits{events.rank}", 1)
        events.emit("attempt", facts=[attempt, left, visits])
        if attempt < 2:
            child = subprocess.Popen("trap '' TERM; sleep 100", shell=True, start_new_session=True)
            open(str(child.pid), "w").close()
            dist.barrier()
            assert events.rank == 0
        """,
        "--max-restarts=2",
        "--shutdown-timeout=3",
        f"--master-port={free_port()}",
        *flags,
    )
    assert job.end() == 0, job
    assert [e["facts"] for e in job.events("attempt")] == [[n, [], 1] for n in (0, 0, 1, 1, 2, 2)]


def test_restarts_run_out(cli):
    job = cli(
        "import events; events.emit('ran'); raise SystemExit(4)", "--max-restarts=1", "--nproc=1"
    )
    assert (job.end(), job.ranks("ran")) == (4, [0, 0])


@pytest.mark.parametrize("target", ["launcher", "rank"])
def test_a_stop_by_signal_never_restarts(launch, target):
    job = launch("cli", "plain.waits", flags=["--max-restarts=5"]).wait_for("ready")
    job.signal(SIGKILL, job.rank_pid(0))
    job.wait_for("ready", 4).signal(SIGTERM, job.rank_pid(0) if target == "rank" else None)
    assert job.end(STOPPING) == 143
    assert job.report["restarts"] == 1


def test_eight_jobs_at_once_have_their_own_stores_on_loopback_only(cli):
    script = """
        import ddp, events, os
        ddp.init()
        events.emit("ready", port=os.environ["MASTER_PORT"])
        events.gate()
    """
    jobs = [cli(script) for _ in range(8)]
    ports = {int(job.wait_for("ready").events("ready")[0]["port"]) for job in jobs}
    listening = [each.laddr for each in psutil.net_connections("tcp") if each.status == "LISTEN"]
    assert sorted(tuple(each) for each in listening if each.port in ports) == sorted(
        ("127.0.0.1", port) for port in ports
    )
    assert len(ports) == 8
    for job in jobs:
        job.release()
    assert [job.end() for job in jobs] == [0] * 8


@pytest.mark.parametrize("nodes", [1, 2])
def test_a_port_that_is_taken_is_refused_at_once(cli, nodes):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        job = cli("print('ran')", f"--master-port={port}", f"--nnodes={nodes}")
        assert (job.end(STOPPING), job.out) == (2, "")
    assert f"cannot use port {port}: Address already in use" in job.err


def test_a_plain_command_can_host_a_store_on_the_reserved_port(spawn, write):
    script = write("import ddp; ddp.init(); ddp.dist.destroy_process_group()")
    job = spawn([*CLI, "--nproc-per-node=2", "--no-python", sys.executable, script])
    assert job.end() == 0, job


def test_an_empty_variable_for_the_number_of_ranks_is_refused(cli, spawn):
    job = spawn([*CLI, "--no-python", "true"], env={"PET_NPROC_PER_NODE": ""})
    assert job.end() == 2
    assert "PET_NPROC_PER_NODE is empty" in job.err
    unused = cli("", "--master-addr=", env={"PET_NPROC_PER_NODE": "", "PET_MASTER_PORT": ""})
    assert unused.end() == 0, unused
