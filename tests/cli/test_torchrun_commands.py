"""Commands of the kinds that torchrun's own tests give, and the flags that few jobs use."""

import json
from signal import SIGKILL, SIGTERM, SIGUSR1

import pytest

from harness import CLI, STOPPING, TORCHRUN, free_port
from harness.marks import TORCH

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
