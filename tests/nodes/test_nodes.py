"""Several nodes: launchers on loopback, and in network namespaces whose link is cut."""

import os
import shutil
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress
from signal import SIGCONT, SIGINT, SIGKILL, SIGSTOP, SIGTERM

import psutil
import pytest

from harness import CLI, STOPPING, TORCHRUN, free_port, meeting, until
from harness.marks import TORCH

BACKENDS = ["static", "c10d"]


# Cold, since the launcher turns down torch's native log before its import.
@pytest.mark.parametrize(
    "backend", ["static", pytest.param("c10d", marks=[pytest.mark.cold, pytest.mark.long])]
)
def test_nodes_of_different_sizes_form_one_group(node, backend):
    jobs = [node(n, backend, "ddp.never_destroys", nprocs=n + 1) for n in (0, 1)]
    assert [(job.end(), job.err) for job in jobs] == [(0, "")] * 2, jobs
    assert jobs[0].ranks("returned") == [0, 1, 2]


def test_the_second_nodes_variables_are_torchruns(spawn, write):
    if TORCH < (2, 13):
        pytest.skip("follows the torchrun of torch 2.13 and later")
    script = write("""
        import os
        wanted = ("RANK", "SIZE", "_NAME", "MASTER_", "_ID", "_STORE", "RESTART")
        found = [each for each in os.environ.items() if any(map(each[0].count, wanted))]
        with open(os.environ["LOCAL_RANK"], "w") as file:
            print(sorted(found), file=file)
    """)
    port, seen = free_port(), []
    for launcher in (CLI, TORCHRUN):
        flags = [[*meeting("static", n, "127.0.0.1", port), f"--role=r{n}"] for n in (0, 1)]
        jobs = [spawn([*launcher, *each, "--nproc-per-node=2", script]) for each in flags]
        assert [job.end() for job in jobs] == [0, 0], jobs
        seen.append((jobs[1].folder / "1").read_text())
    assert seen[0] == seen[1]
    assert "('RANK', '3')" in seen[0]


@pytest.mark.parametrize(("backend", "target"), [("static", 0), ("static", 1), ("c10d", 1)])
def test_a_stop_reaches_every_node_at_the_same_step(node, backend, target):
    jobs = [node(n, backend, "ddp.steps", nprocs=2) for n in (0, 1)]
    jobs[0].wait_for("ready", 4)
    jobs[target].signal(SIGINT)
    assert [job.end(STOPPING) for job in jobs] == [130, 130], jobs
    left = [(event["step"], event["total"]) for event in jobs[0].events("left")]
    assert left == [(left[0][0], 4)] * 4


def test_a_failure_reaches_idle_ranks_on_another_node(node):
    jobs = [node(n, "static", "plain.exits") for n in (0, 1)]
    jobs[0].wait_for("ready").release()
    assert [job.end(STOPPING) for job in jobs] == [7, 7], jobs
    assert jobs[0].ranks("finally") == [0, 1]


def test_every_node_blames_the_first_cause(node):
    jobs = [node(n, "static", "ddp.raises_and_lingers", nprocs=2 - n) for n in (0, 1)]
    for job in jobs:
        assert job.end() == 1
        assert job.report["cause"]["rank"] == 2, job
        assert job.err.endswith("ValueError: boom\n")


@pytest.mark.parametrize(("backend", "victim"), [("static", 0), ("static", 1), ("c10d", 0)])
def test_a_killed_launcher_stops_the_other_node(node, backend, victim):
    jobs = [node(n, backend, "plain.waits") for n in (0, 1)]
    jobs[0].wait_for("ready")
    jobs[victim].signal(SIGKILL)
    assert jobs[1 - victim].end(STOPPING) == 1
    assert "has lost its launcher" in jobs[1 - victim].err
    jobs[victim].end(STOPPING)
    assert jobs[0].ranks("finally") == [0, 1]


def test_a_node_that_has_finished_waits_for_slow_work_on_another(node, write):
    script = write(
        "import ddp, events, time; ddp.init(); time.sleep(4 * events.rank); events.emit('worked')"
    )
    jobs = [node(n, "static", script, flags=["--shutdown-timeout=1"]) for n in (0, 1)]
    assert jobs[0].end() == 0
    assert jobs[0].ranks("worked") == [0, 1]
    assert jobs[1].end() == 0


def test_a_script_may_choose_its_own_port(node, write):
    address = f"tcp://127.0.0.1:{free_port()}"
    script = write(
        f"import ddp, events; ddp.init(init_method={address!r}, rank=events.rank, world_size=2)"
    )
    jobs = [node(n, "static", script) for n in (0, 1)]
    assert [job.end() for job in jobs] == [0, 0], jobs


@pytest.mark.parametrize("backend", BACKENDS)
def test_all_nodes_restart_together_on_a_fresh_store(node, write, backend):
    script = write("""
        import ddp, events, os
        ddp.init()
        visits = ddp.dist.distributed_c10d._get_default_store().add(f"visits{events.rank}", 1)
        attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
        events.emit("attempt", facts=[attempt, visits])
        ddp.total()
        assert (attempt, events.rank) != ("0", 1)
    """)
    jobs = [node(n, backend, script, flags=["--max-restarts=1"]) for n in (0, 1)]
    assert [job.end() for job in jobs] == [0, 0], jobs
    assert [e["facts"] for e in jobs[0].events("attempt")] == [["0", 1]] * 2 + [["1", 1]] * 2


def test_an_elastic_job_admits_a_node_and_survives_its_loss(node, write):
    script = write("""
        import events, os
        restarts = os.environ["TORCHELASTIC_RESTART_COUNT"]
        events.emit("world", size=os.environ["WORLD_SIZE"], restarts=restarts)
        events.gate()
    """)
    first = node(0, "c10d", script, nodes="1:2", flags=["--max-restarts=1"]).wait_for("world", 1)
    second = node(1, "c10d", script, nodes="1:2", flags=["--max-restarts=1"]).wait_for("world", 3)
    second.signal(SIGKILL)
    first.wait_for("world", 4).release()
    assert first.end() == 0, first
    worlds = [(event["size"], event["restarts"]) for event in first.events("world")]
    assert worlds == [("1", "0"), ("2", "0"), ("2", "0"), ("1", "1")]


@pytest.mark.parametrize(
    ("backend", "option"), [("static", "timeout=1"), ("c10d", "is_host=0,read_timeout=1")]
)
def test_an_unreachable_endpoint_is_one_clear_message(node, backend, option):
    job = node(1, backend, "plain.returns", flags=[f"--rdzv-conf={option}"])
    assert job.end() == 1
    [line] = [each for each in job.err.splitlines() if "waiting for" not in each]
    assert "the rendezvous at 127.0.0.1:" in line
    assert "Connection refused" in line


def test_a_signal_ends_the_wait_for_other_nodes(node):
    job = node(0, "static", "plain.returns")
    job.until(lambda: job.matching("nccl_spawn supervisor"), "the supervisor").pop().send_signal(
        SIGTERM
    )
    assert job.end(STOPPING) == 143
    assert job.report["cause"]["kind"] == "signal"


@pytest.mark.parametrize("backend", BACKENDS)
def test_three_nodes_stop_at_one_step_and_name_one_cause(node, backend):
    jobs = [node(n, backend, "ddp.steps", nodes=3) for n in range(3)]
    jobs[0].wait_for("ready", 3)
    jobs[2].signal(SIGTERM)
    assert [job.end(STOPPING) for job in jobs] == [143] * 3, jobs
    left = [(event["step"], event["total"]) for event in jobs[0].events("left")]
    assert left == [(left[0][0], 3)] * 3
    assert [len(job.report["ranks"]) for job in jobs] == [3] * 3


def test_the_loss_of_a_third_node_is_passed_on(node):
    jobs = [node(n, "static", "plain.waits", nodes=3) for n in range(3)]
    jobs[0].wait_for("ready", 3)
    jobs[2].signal(SIGKILL)
    for job in jobs[:2]:
        assert job.end(STOPPING) == 1
        assert job.err.endswith("node 2 has lost its launcher\n"), job


def test_a_second_ctrl_c_ends_the_wait_for_another_node(node, write):
    script = write("import events, plain; events.rank and plain.slow_clean_up(1)")
    jobs = [node(n, "static", script, flags=["--shutdown-timeout=100"]) for n in (0, 1)]
    jobs[0].wait_for("ready", 1)
    jobs[0].until(lambda: len(jobs[0].processes()) == 1, "its own rank's end")
    jobs[0].signal(SIGINT)
    jobs[0].wait_for_output("waiting for node 1").signal(SIGINT)
    assert jobs[0].end(STOPPING) == 130
    assert jobs[1].status is None


@pytest.mark.parametrize("stranger", ["nested", "idle"])
def test_strangers_on_the_nodes_port_change_nothing(node, stranger):
    jobs = [node(n, "static", "plain.waits") for n in (0, 1)]
    jobs[0].wait_for("ready")
    launcher = psutil.Process(jobs[0].pid)
    launcher.rlimit(psutil.RLIMIT_NOFILE, (200, 200))
    listeners = [each.laddr for each in launcher.net_connections() if each.status == "LISTEN"]
    [address] = [each for each in listeners if each.port != node.port]
    with ExitStack() as held:
        count = 300 if stranger == "idle" else 1
        opened = [held.enter_context(socket.create_connection(address, 20)) for _ in range(count)]
        if stranger == "nested":
            opened[0].sendall(b"[" * 2000 + b"\n")
        for connection in opened:
            with suppress(ConnectionResetError):
                assert connection.recv(1) == b""
        jobs[0].release()
        assert [(job.end(STOPPING), job.err) for job in jobs] == [(0, "")] * 2, jobs


@pytest.mark.parametrize(
    ("backend", "flag"),
    [
        *(("static", flag) for flag in ("--nnodes=3", "--max-restarts=2", "--rdzv-id=other")),
        *(("c10d", flag) for flag in ("--nnodes=2:3", "--max-restarts=2")),
    ],
)
def test_nodes_that_disagree_all_name_the_flag(node, backend, flag):
    jobs = [node(n, backend, "plain.returns", flags=[flag] * n) for n in (0, 1)]
    for job in jobs:
        assert job.end(90) == 1, job
        assert f"error: the nodes disagree: {flag.partition('=')[0]} is " in job.err, job
    assert not jobs[0].events("began")


def test_two_launchers_with_one_node_rank_do_not_run(node):
    jobs = [node(n, "static", "plain.returns", nodes=3) for n in (0, 1, 1)]
    for job in jobs:
        assert job.end(90) == 1, job
        assert "two launchers have --node-rank 1" in job.err, job
    assert not jobs[0].events("began")


def test_one_that_comes_later_is_turned_away_and_harms_nobody(node):
    jobs = [node(n, "static", "plain.waits") for n in (0, 1)]
    jobs[0].wait_for("ready")
    late = node(1, "static", "plain.waits")
    assert late.end(90) == 1
    assert "two launchers have --node-rank 1" in late.err
    late.release()
    assert [job.end() for job in jobs] == [0, 0], jobs
    assert late.ranks("began") == [0, 1]


def wait_for_key(node, key):
    """In the rendezvous's store: nothing else shows how far a launcher has come."""
    from torch.distributed import TCPStore

    def is_listening():
        with suppress(OSError), socket.create_connection(("127.0.0.1", node.port)):
            return True

    until(is_listening, "the store")
    store = TCPStore("127.0.0.1", node.port, wait_for_workers=False)
    until(lambda: store.check([f"nccl_spawn/{key}"]), key)


@pytest.mark.parametrize("signum", [SIGKILL, SIGSTOP])
def test_a_launcher_that_goes_while_it_waits_can_come_again(node, signum):
    jobs = [node(n, "static", "plain.returns", nodes=3) for n in (0, 1)]
    wait_for_key(node, "0/arrival/1")
    jobs[1].signal(signum)
    if signum == SIGKILL:
        jobs[1] = node(1, "static", "plain.returns", nodes=3)
    jobs.append(node(2, "static", "plain.returns", nodes=3))
    if signum == SIGSTOP:
        wait_for_key(node, "0/call/1")  # it has been found absent
        jobs[1].signal(SIGCONT)
    assert [job.end() for job in jobs] == [0, 0, 0], jobs


def test_the_flags_of_a_launcher_that_has_died_bind_nobody(node):
    host = node(0, "c10d", "plain.returns", flags=["--rdzv-id=another"])
    dead = node(1, "c10d", "plain.returns", flags=["--max-restarts=2"])
    wait_for_key(node, "terms/j/first")
    dead.signal(SIGKILL)
    jobs = [node(n, "c10d", "plain.returns") for n in (1, 2)]
    assert [job.end() for job in jobs] == [0, 0], jobs
    assert host.status is None


def test_a_c10d_node_that_meets_a_static_one_names_the_flag(node):
    node(0, "static", "plain.returns")
    job = node(1, "c10d", "plain.returns")
    assert job.end(90) == 1
    assert "the nodes disagree: --rdzv-backend is" in job.err


@pytest.fixture
def hosts():
    """Two network namespaces, joined by one link."""
    names = [f"nccl-spawn-{os.getpid()}-{n}" for n in (0, 1)]

    def ip(text):
        return subprocess.run(["ip", *text.split()], capture_output=True).returncode == 0

    if not shutil.which("ip") or not ip(f"netns add {names[0]}"):
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        assert ip(f"netns add {names[1]}")
        assert ip(f"-n {names[0]} link add wire type veth peer name wire netns {names[1]}")
        for number, name in enumerate(names):
            assert ip(f"-n {name} address add 10.77.0.{number + 1}/24 dev wire")
            assert ip(f"-n {name} link set wire up") and ip(f"-n {name} link set lo up")
        yield names, lambda: ip(f"-n {names[1]} link set wire down")
    finally:
        for name in names:
            ip(f"netns delete {name}")


@pytest.mark.parametrize("backend", BACKENDS)
@pytest.mark.waits
def test_a_cut_link_stops_both_sides(hosts, node, backend):
    names, cut = hosts
    jobs = [
        node(
            n,
            backend,
            "ddp.steps",
            flags=[f"--local-addr=10.77.0.{n + 1}"],
            host="10.77.0.1",
            env={"GLOO_SOCKET_IFNAME": "wire", "JOB_NETWORK": names[n]},
        )
        for n in (0, 1)
    ]
    jobs[0].wait_for("ready")
    assert cut()
    for job in jobs:
        assert job.end(40) == 1, job
        assert "has been silent" in job.err.splitlines()[-1]
    assert jobs[0].ranks("finally") == [0, 1]


FORWARDER = """
    import events, socket, sys, threading
    def copy(source, target):
        while data := source.recv(65536):
            target.sendall(data)
    def forward(client):
        with client, socket.create_connection(("10.77.0.1", int(sys.argv[1]))) as node:
            threading.Thread(target=copy, args=(node, client), daemon=True).start()
            copy(client, node)
    server = socket.create_server(("10.77.0.2", int(sys.argv[1])))
    server.settimeout(events.LIFE)
    while True:
        threading.Thread(target=forward, args=server.accept()[:1], daemon=True).start()
"""


@pytest.mark.long
def test_nodes_meet_and_restart_behind_an_address_that_forwards_one_port(hosts, node, spawn, write):
    names, _ = hosts
    spawn([sys.executable, write(FORWARDER), node.port], env={"JOB_NETWORK": names[1]})
    options = {"flags": ["--max-restarts=1"], "host": "10.77.0.2"}
    envs = ({"GLOO_SOCKET_IFNAME": "wire", "JOB_NETWORK": name} for name in names)
    jobs = [
        node(n, "static", "wrapped.fails_at_first", env=env, **options)
        for n, env in enumerate(envs)
    ]
    assert [(job.end(), job.report["restarts"]) for job in jobs] == [(0, 1)] * 2, jobs


@pytest.mark.long
@pytest.mark.waits
@pytest.mark.parametrize(
    ("backend", "numbers", "host", "why"),
    [
        ("static", [0, 2], "10.77.0.1", "nodes 1 and 3 have not come"),
        ("c10d", [0, 1], "10.77.0.1", "2 of the 4 that it takes have come"),
        ("static", [1], "10.77.0.2", "that port does not answer (Connection refused)"),
        ("static", [0, 1], "node0.invalid", "that name does not resolve"),
    ],
)
def test_nodes_that_cannot_meet_say_why_and_wait_on(hosts, node, backend, numbers, host, why):
    env = {"JOB_NETWORK": hosts[0][0]}
    for job in [node(n, backend, "plain.waits", nodes=4, host=host, env=env) for n in numbers]:
        job.until(lambda: why in (job.folder / "err").read_text(), why)  # noqa: B023
        assert job.status is None
