"""Commands of the kinds that torchrun's own tests give, and the flags that few jobs use."""

import json
import os
import sys
from signal import SIGKILL, SIGTERM, SIGUSR1

import pytest

from harness import CLI, STOPPING, TORCHRUN, free_port
from harness.marks import TORCH, long, peer

PROBE = """
    import os, sys, habits, torch.distributed as dist
    dist.init_process_group("gloo", sys.argv[1], rank=int(os.environ["RANK"]), world_size=2)
    dist.barrier()
    writable = os.access(os.path.dirname(os.environ["TORCHELASTIC_ERROR_FILE"]), os.W_OK)
    variables = [os.environ.get(name) for name in ("LOCAL_RANK", "CUDA_VISIBLE_DEVICES")]
    habits.tell([__name__, dist.is_torchelastic_launched(), writable, variables])
    dist.destroy_process_group()
"""
COMMANDS = {
    "static": "--nnodes=1 --rdzv-id=7 --monitor-interval=1 --start-method=spawn --node-rank=0",
    "run-path": "--run-path --logs_specs=default --master-addr=localhost",
    "range": "--nnodes=1:2 --rdzv-backend=c10d --rdzv-endpoint=localhost:{port} --rdzv-id=7 "
    "--rdzv_conf=last_call_timeout=1",
    "logs": "--standalone --redirect=3 --tee=3 --event-log-handler=null --log-dir=logs",
    "virtual": "--standalone --virtual-local-rank --start-method=forkserver",
}


@pytest.mark.parametrize("name", COMMANDS)
def test_it_runs_as_under_torchrun(spawn, write, name):
    if TORCH < (2, 13):
        pytest.skip("follows the torchrun of torch 2.13 and later")
    seen = []
    for launcher in (CLI, TORCHRUN):
        port = free_port()
        flags = [*COMMANDS[name].format(port=port).split(), f"--master-port={port}"]
        address = f"tcp://localhost:{port}" if name == "run-path" else "env://"
        env = {"CUDA_VISIBLE_DEVICES": "5,3", "PET_NPROC_PER_NODE": "2", "PET_MODULE": "0"}
        job = spawn([*launcher, *flags, write(PROBE), address], env=env)
        assert job.end() == 0, job
        seen.append(sorted((each["rank"], each["what"]) for each in job.events("told")))
    assert seen[0] == seen[1]
    assert [rank for rank, _ in seen[0]] == [0, 1]


def test_quotes_that_no_shell_has_removed_are_no_error(spawn):
    flags = ["--rdzv-backend=c10d", f"--rdzv-endpoint=localhost:{free_port()}", "--nnodes=1:2"]
    conf = "--rdzv-conf='join_timeout=60,last_call_timeout=1,timeout=60'"
    job = spawn([*CLI, *flags, conf, "--no-python", "printenv", "RANK"])
    assert (job.end(), job.out) == (0, "0\n"), job


@pytest.mark.parametrize("signum", [SIGTERM, SIGKILL])
def test_record_has_a_file_to_write_which_goes_with_the_job(cli, tmp_path, signum):
    (folder := tmp_path / "temporary").mkdir()
    script = """
        import contextlib, events
        from torch.distributed.elastic.multiprocessing.errors import record
        with contextlib.suppress(KeyError):
            record(lambda: {}[events.rank])()
        events.emit("ready")
        events.idle()
    """
    job = cli(script, env={"TMPDIR": str(folder)}).wait_for("ready")
    written = [json.loads(each.read_text()) for each in sorted(folder.glob("*/*/error.json"))]
    assert [each["message"]["message"] for each in written] == ["KeyError: 0", "KeyError: 1"]
    job.signal(signum)
    assert job.end(STOPPING) == 128 + signum
    assert list(folder.glob("nccl_spawn*")) == []


def test_a_signal_named_in_signals_to_handle_stops_the_job(cli):
    script = """
        import events, signal, sys
        signal.signal(signal.SIGUSR1, lambda *_: (events.emit("saved"), sys.exit()))
        events.emit("ready")
        events.idle()
    """
    job = cli(script, "--signals-to-handle=SIGTERM,SIGUSR1").wait_for("ready")
    job.signal(SIGUSR1)
    assert (job.end(STOPPING), job.ranks("saved")) == (128 + SIGUSR1, [0, 1]), job


@pytest.mark.parametrize("kind", ["auto", "xpu"])
@pytest.mark.cold
def test_one_rank_for_each_device_that_is_not_cuda(spawn, write, kind):
    stand_in = """
        from types import SimpleNamespace as Module
        cuda = Module(device_count=lambda: 0, is_available=lambda: False)
        xpu = accelerator = Module(device_count=lambda: 5, is_available=lambda: True)
    """
    env = {"PYTHONPATH": str(write(stand_in, "stand_in/torch.py").parent)}
    argv = [f"--nproc-per-node={kind}", "--no-python", "printenv", "WORLD_SIZE"]
    job = spawn([*CLI, *argv], env=env)
    assert (job.end(), job.out.split()) == (0, ["5"] * 5), job


TWO_GPUS_ON_ONE_NODE = """
    import builtins, io, os, sys, types
    if sys.argv[0] == "-c" and "numa" in sys.orig_argv[2][:400]:
        import torch
        torch.cuda.is_available, torch.cuda.device_count = lambda: True, lambda: 2
        place = {"pci_domain_id": 0, "pci_bus_id": 1, "pci_device_id": 0}
        torch.cuda.get_device_properties = lambda index: types.SimpleNamespace(**place)
        def stand_in(path, *args, real=open, **kwargs):
            name = os.path.basename(str(path))
            own = str(path).partition("/cpu/cpu")[2].partition("/")[0]
            texts = {"numa_node": "1", "cpulist": "0-4095", "thread_siblings_list": own}
            return io.StringIO(texts[name]) if name in texts else real(path, *args, **kwargs)
        builtins.open = stand_in
"""


@pytest.mark.cold
@pytest.mark.parametrize(
    "flags", [long(["exclusive"]), long(["exclusive", "--preload=json"]), long(["node"])]
)
def test_numa_binding_gives_each_rank_the_cpus_near_its_gpu(cli, write, flags):
    if TORCH[:2] != (2, 13) or len(allowed := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("stands in for what torch 2.13 reads, and needs two CPUs")
    env = {"PYTHONPATH": str(write(TWO_GPUS_ON_ONE_NODE, "stand_in/sitecustomize.py").parent)}
    script = """
        import os
        with open("cpus", "a") as file:
            file.write(f"{os.environ['RANK']} {sorted(os.sched_getaffinity(0))}\\n")
    """
    job = cli(script, "--numa-binding", *flags, env=env)
    assert (job.end(), job.err) == (0, ""), job
    half = (len(allowed) + 1) // 2
    shares = [allowed] * 2 if flags == ["node"] else [allowed[:half], allowed[half:]]
    lines = sorted((job.folder / "cpus").read_text().splitlines())
    assert lines == [f"{rank} {share}" for rank, share in enumerate(shares)]


def test_numa_binding_with_no_gpu_warns_and_runs(cli):
    job = cli("", "--numa-binding=node", env={"CUDA_VISIBLE_DEVICES": ""})
    warning = "nccl_spawn: warning: --numa-binding has no effect: torch finds no GPU\n"
    assert (job.end(), job.err) == (0, warning)


@pytest.mark.parametrize("launcher", [CLI, peer(TORCHRUN)])
def test_lines_are_duplicated_by_their_filters(spawn, write, launcher):
    if TORCH < (2, 13) and launcher == TORCHRUN:
        pytest.skip("follows the torchrun of torch 2.13 and later")
    # One write each, since torchrun may filter half a line.
    script = write(r"import os; os.write(1, b'loss 1\nother\na,b\n'); os.write(2, b'loss 2\n')")
    flags = ["--duplicate-stdout-filters=loss,a,,b", "--duplicate_stderr_filters=nothing"]
    job = spawn([*launcher, "--standalone", "--tee=3", "--log-dir=logs", *flags, script])
    assert job.end() == 0, job
    files = sorted(job.folder.glob("logs/*/attempt_0/filtered_*.log"))
    assert [each.read_text() for each in files] == ["", "[default0]:loss 1\n[default0]:a,b\n"]


@pytest.mark.parametrize("python", ["ours", "another"])
def test_a_console_script_is_found_on_the_path(spawn, write, tmp_path, python):
    (other := tmp_path / "python3").symlink_to(os.path.realpath(sys.executable))
    named = sys.executable if python == "ours" else other
    text = f"#!{named}\nimport os, sys; print(os.environ['RANK'], sys.argv[1], sys.executable)"
    (script := write(text, "bin/mytrain")).chmod(0o755)
    job = spawn([*CLI, "mytrain", "x"], env={"PATH": f"{script.parent}:{os.environ['PATH']}"})
    assert (job.end(), job.out, job.err) == (0, f"0 x {named}\n", "")


@pytest.mark.parametrize("flags", [[], ["--standalone"]])
def test_an_inherited_node_rank_is_ignored_on_one_node(spawn, flags):
    job = spawn([*CLI, *flags, "--no-python", "printenv", "RANK"], env={"PET_NODE_RANK": "3"})
    assert (job.end(), job.out, job.err) == (0, "0\n", "")


def test_virtual_local_rank_goes_by_hips_devices(spawn):
    shell = ["--no-python", "sh", "-c", "echo $RANK $HIP_VISIBLE_DEVICES $CUDA_VISIBLE_DEVICES"]
    env = {"HIP_VISIBLE_DEVICES": "6,4", "CUDA_VISIBLE_DEVICES": "0,1"}
    job = spawn([*CLI, "--nproc-per-node=2", "--virtual-local-rank", *shell], env=env)
    assert (job.end(), sorted(job.out.splitlines())) == (0, ["0 6 6", "1 4 4"])
