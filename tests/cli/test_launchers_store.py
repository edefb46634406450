"""A client finds a store at MASTER_PORT with no init_process_group, as under torchrun."""

import subprocess
import sys
from signal import SIGKILL

import psutil
import pytest

from harness import CLI, STOPPING, TORCHRUN, free_port
from harness.marks import long, needs, peer

CLIENT = """
    import datetime, events, os, torch.distributed as dist
    where = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    store = dist.TCPStore(*where, is_master=False, timeout=datetime.timedelta(seconds=20))
    events.emit("counted", count=store.add(f"rank {events.rank}", 1))
    dist.init_process_group("gloo")
    dist.barrier()
    events.emit("ready")
    events.gate()
    if os.environ["TORCHELASTIC_RESTART_COUNT"] == "0" != os.environ["TORCHELASTIC_MAX_RESTARTS"]:
        raise ValueError
"""


def listening_at(job):
    connections = (each for process in job.processes() for each in process.net_connections())
    return {each.laddr.ip for each in connections if each.status == psutil.CONN_LISTEN}


@pytest.mark.parametrize("flags", [["--max-restarts=1"], long(["--no-python", sys.executable])])
def test_it_is_on_loopback_and_has_fresh_keys_after_a_restart(cli, flags):
    job = cli(CLIENT, *flags).wait_for("ready")
    assert listening_at(job) == {"127.0.0.1"}
    job.release()
    assert job.end() == 0, job
    counts = [event["count"] for event in job.events("counted")]
    assert counts == [1] * (4 if len(flags) == 1 else 2), job
    assert "left behind" not in job.err


@pytest.mark.long
def test_it_goes_with_a_launcher_that_is_killed(cli):
    job = cli(CLIENT).wait_for("ready")
    job.signal(SIGKILL)
    assert job.end(STOPPING) == 137


def test_no_process_is_started_for_a_job_that_does_not_need_it(launch):
    job = launch("cli", "ddp.waits").wait_for("ready")
    assert not job.matching("store_main")


def test_a_script_can_still_host_it(cli):
    job = cli("""
        import events, os, torch.distributed as dist
        where = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
        store = dist.TCPStore(*where, 2, events.rank == 0)
        dist.init_process_group("gloo", store=store, rank=events.rank, world_size=2)
        dist.barrier()
    """)
    assert job.end() == 0, job


@pytest.mark.clients
@pytest.mark.parametrize("launcher", [CLI, peer(TORCHRUN)])
def test_torchft_makes_a_step(spawn, write, launcher):
    needs("torchft")
    if subprocess.run(["unshare", "-n", "ip", "link"], capture_output=True).returncode:
        pytest.skip("needs root and `ip`, since torchft listens on every interface")
    script = write("""
        import events, torch, torchft
        from torchft._torchft import LighthouseServer
        own = events.rank == 0 and LighthouseServer(bind="127.0.0.1:29510", min_replicas=1)
        manager = torchft.Manager(
            torchft.ProcessGroupGloo(), lambda state: None, dict, min_replica_size=1,
            lighthouse_addr="http://127.0.0.1:29510", hostname="127.0.0.1",
        )
        manager.start_quorum()
        manager.allreduce(total := torch.ones(1)).wait()
        events.emit("stepped", committed=manager.should_commit(), total=total.item())
        events.wait_for("stepped", 2)
        manager.shutdown()
    """)
    alone = ["unshare", "-n", "sh", "-c", 'ip link set lo up; exec "$@"', "sh"]
    flags = ["--nproc-per-node=2", f"--master-port={free_port()}"]
    job = spawn([*alone, *launcher, *flags, script])
    assert job.end() == 0, job
    assert [(each["committed"], each["total"]) for each in job.events("stepped")] == [(True, 1)] * 2
