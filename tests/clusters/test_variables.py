"""Nodes that a scheduler's variables describe. No scheduler runs here."""

import re
from signal import SIGUSR1, SIGUSR2

import pytest

from nccl_spawn._cli import flags
from nccl_spawn._cli.plan import make_plan
from nccl_spawn._system.errors import UsageError

from harness import CLI, MAIN, STOPPING, command, free_port
from harness.marks import long

STEP = {
    **{"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NODELIST": "r[08-9]_n[3,5],m1"},
    **{"SLURM_STEP_NUM_NODES": "5", "SLURM_STEP_NUM_TASKS": "5", "SLURM_NODEID": "3"},
    **{"SLURM_GPUS_ON_NODE": "4", "PATH": "/nowhere"},
}
TASKS = {
    **{**STEP, "SLURM_STEP_NUM_TASKS": "12", "SLURM_STEP_TASKS_PER_NODE": "2(x3),3(x2)"},
    **{"SLURM_PROCID": "8", "SLURM_LOCALID": "2"},
}
SKY = {"SKYPILOT_NODE_IPS": "10.0.0.1\n10.0.0.2\n", "SKYPILOT_NODE_RANK": "1"}
SAGE = {"SM_HOSTS": '["algo-1", "algo-2"]', "SM_CURRENT_HOST": "algo-2", "SM_NUM_GPUS": "8"}
ONE_NODE = (1, 1, 0, None)


@pytest.fixture
def plan(monkeypatch):
    def make(env, *argv):
        for name, value in env.items():
            monkeypatch.setenv(name, value)
        return make_plan(*flags.parse([*argv, str(MAIN)]), make.said.append)

    make.said = []
    return make


@pytest.mark.parametrize(
    ("env", "argv", "expected"),
    [
        (STEP, [], (4, 5, 3, "r08_n3")),
        (STEP, ["--nproc-per-node=2", "--nnodes=5"], (2, 5, 3, "r08_n3")),
        ({**STEP, "CUDA_VISIBLE_DEVICES": "0,1"}, [], (2, 5, 3, "r08_n3")),
        (TASKS, ["--nproc-per-node=3"], (1, 12, 8, "r08_n3")),
        (STEP, ["--standalone"], ONE_NODE),
        (STEP, ["--nnodes=1"], ONE_NODE),
        ({**STEP, "SLURM_STEP_ID": "4294967290"}, [], ONE_NODE),
        ({**STEP, "SLURM_PTY_PORT": "1"}, [], ONE_NODE),
        ({**STEP, "TORCHELASTIC_MAX_RESTARTS": "0"}, [], ONE_NODE),
        (SKY, [], (1, 2, 1, "10.0.0.1")),
        (SAGE, [], (8, 2, 1, "algo-1")),
    ],
)
def test_the_nodes_are_taken_from_them(plan, env, argv, expected):
    made = plan(env, *argv)
    meeting = made.meeting
    assert (made.nprocs, meeting.max_nodes, meeting.node_rank, meeting.host) == expected


def test_a_task_has_its_local_ranks_share_of_the_flags(plan):
    made = plan(TASKS, "--tee=2:3", "--local-ranks-filter=0", "--virtual-local-rank")
    assert (made.logs.tee, made.logs.shown, plan.said) == ([3], set(), [])
    assert [each["CUDA_VISIBLE_DEVICES"] for each in made.own_devices] == ["2"]


@pytest.mark.parametrize(
    ("env", "argv", "error"),
    [
        (TASKS, ["--nproc-per-node=8"], "3 tasks here, each of which is one rank"),
        ({**STEP, "SLURM_NODEID": "x"}, [], "SLURM_NODEID must be a whole number"),
        ({**SAGE, "SM_HOSTS": "[]"}, [], "SM_HOSTS does not list"),
        ({}, ["--rdzv-endpoint=tcp://n1:29400"], "as in 'n1:29400'"),
        ({}, ["--master-addr=n1:29400"], "give it 'n1', and --master-port 29400"),
        ({}, ["--master-addr=tcp://n1"], "as in 'n1'"),
        ({"PET_MASTER_ADDR": "[::1]:1"}, [], "^PET_MASTER_ADDR takes a host alone"),
        ({"PET_NNODES": "two"}, [], "^PET_NNODES must be"),
        ({"TORCH_ELASTIC_SHUTDOWN_TIMEOUT": "x"}, [], "^TORCH_ELASTIC_SHUTDOWN_TIMEOUT must be"),
    ],
)
def test_an_error_names_what_was_given_and_the_right_spelling(plan, env, argv, error):
    with pytest.raises(UsageError, match=error):
        plan(env, *argv)


def test_flags_that_can_do_nothing_get_a_warning(plan):
    assert (
        plan({}, "--local-ranks-filter=2", "--requeue", "--master-addr=::1").meeting.host == "::1"
    )
    assert [each.split()[1] for each in plan.said] == ["--requeue", "--local-ranks-filter"]


def pytorch_job(node, port):
    own = {"MASTER_ADDR": "localhost", "MASTER_PORT": port, "RANK": node, "WORLD_SIZE": 2}
    return {**trainer(node, port), **own}


def trainer(node, port):
    place = {"PET_MASTER_ADDR": "localhost", "PET_MASTER_PORT": port, "PET_NODE_RANK": node}
    return {"PET_NNODES": 2, "PET_NPROC_PER_NODE": 2, **place}


def elastic_job(node, port):
    place = {"PET_RDZV_ENDPOINT": f"localhost:{port}", "PET_RDZV_BACKEND": "c10d"}
    more = {"PET_RDZV_CONF": f"is_host={1 - node},last_call_timeout=1", "PET_STANDALONE": ""}
    return {"PET_NNODES": "2:3", "PET_NPROC_PER_NODE": 2, **place, **more}


@pytest.mark.parametrize("variables", [long(pytorch_job), trainer, long(elastic_job)])
def test_kubeflows_make_one_job(spawn, write, variables):
    script = write("import ddp, events; ddp.init(); events.tell(f'{events.rank} of {ddp.total()}')")
    port = free_port()
    jobs = [spawn([*CLI, script], env=variables(node, port)) for node in (0, 1)]
    assert [job.end() for job in jobs] == [0, 0], jobs
    told = sorted(each["what"] for job in jobs for each in job.events("told"))
    assert told == [f"{rank} of 4.0" for rank in range(4)]


@pytest.mark.parametrize(("signum", "target"), [(SIGUSR1, "launcher"), long(SIGUSR2, "rank")])
def test_a_warning_signal_stops_ranks_that_call_should_stop(launch, signum, target):
    job = launch("cli", "wrapped.cooperates").wait_for("ready")
    job.signal(signum, job.rank_pid(1) if target == "rank" else None)
    assert (job.end(STOPPING), job.ranks("saved")) == (128 + signum, [0, 1]), job
    assert ("sent to rank" in job.err) == (target == "rank")


def test_but_not_those_that_handle_it(cli):
    job = cli("""
        import events, nccl_spawn, signal
        handle = lambda: signal.signal(signal.SIGUSR1, lambda *_: events.emit("handled"))
        events.rank and handle()
        nccl_spawn.should_stop()
        handle() if events.rank == 0 else None
        events.emit("ready")
        events.wait_for("handled", 2)
        assert not nccl_spawn.should_stop()
    """).wait_for("ready")
    job.signal(SIGUSR1)
    assert (job.end(), job.ranks("handled")) == (0, [0, 1]), job


def test_nodes_that_share_a_log_tell_the_cause_once_with_time_and_host(spawn, tmp_path):
    port = free_port()
    with open(tmp_path / "log", "ab") as log:
        given = ["--nnodes=2", f"--master-port={port}", "--tee=1", f"--log-dir={tmp_path}/logs"]
        argvs = (command("cli", "ddp.raises", 1, [*given, f"--node-rank={n}"]) for n in (0, 1))
        jobs = [spawn(argv, stderr=log, events=tmp_path / "events") for argv in argvs]
    jobs[0].wait_for("ready").release()
    assert [job.end() for job in jobs] == [1, 1]
    cause = r"nccl_spawn: rank 1 .* raised ValueError \[\d{4}-\d\d-\d\d [\d:]{8} \S+]\n"
    logs = [tmp_path / "log", *tmp_path.glob("logs/*/nccl_spawn.log")]
    assert [len(re.findall(cause, each.read_text())) for each in logs] == [1, 1, 1]
