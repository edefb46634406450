"""The verdicts on a hang, and the hang timeout."""

import re
from signal import SIGCONT, SIGINT, SIGSTOP, SIGTERM

import pytest

from harness import CLI, ROOT, STOPPING, command, workload_file
from harness.marks import TORCH, long, needs

STOPS = {"NCCL_SPAWN_HANG_TIMEOUT": "200"}  # so only a proven deadlock can stop the job
LINES = workload_file("hangs").read_text().splitlines()


def at(comment):
    [number] = [n for n, line in enumerate(LINES, 1) if line.endswith(f"# {comment}")]
    return f"hangs.py:{number}"


def waits(job):
    """By rank: its operation, its line and whom it waits for."""
    return {
        rank: (each["operation"], each["called_at"], each["awaited"])
        for each in job.report["cause"]["waits"]
        for rank in each["ranks"]
    }


def around(operation, comment, ranks, step):
    return {rank: (operation, at(comment), [(rank + step) % ranks]) for rank in range(ranks)}


DEADLOCKS = {
    "cycle_of_groups": around("all_reduce", "the cycle", 3, 1),
    "all_receive": around("recv", "both receive", 2, 1),
    "all_send": around("send", "both send", 2, 1),
    "ring_of_batches": around("recv", "the batch", 3, -1),
    "beside_idle_threads": around("recv", "both receive", 2, 1),
    "different_sizes": around("all_reduce", "of two sizes", 2, 1),
    "different_operations": {
        0: ("all_reduce", at("one reduces"), [1]),
        1: ("broadcast", at("one broadcasts"), [0]),
    },
}


@pytest.mark.parametrize("name", DEADLOCKS)
def test_a_deadlock_is_proven_with_each_ranks_operation_line_and_peer(launch, backend, name):
    expected = DEADLOCKS[name]
    job = launch("cli", f"hangs.{name}", len(expected), env={**backend, **STOPS})
    if (backend["JOB_BACKEND"], name) == ("nccl", "all_send") and TORCH >= (2, 15):
        assert "may have buffered a send" in job.standstill()  # nccl2 does not say
        return
    assert job.end() == 124, job
    assert (job.report["cause"]["kind"], job.report["cause"]["deadlock"]) == ("hang", True)
    assert waits(job) == expected
    assert job.ranks("finally") == list(expected)
    assert job.err.count("deadlock") == 1
    for rank, (operation, place, [peer]) in expected.items():
        line = (
            rf"rank {rank} has waited \d+ s for rank {peer} in {operation}.* at {place} \(.*group"
        )
        assert re.search(line, job.err), job
    documented = set(re.findall(r"`(\w+)`", (ROOT / "docs/report.md").read_text()))
    assert {*job.report["cause"], *job.report["cause"]["waits"][0]} <= documented


@pytest.mark.parametrize("entry", ["start", "run"])
def test_the_exception_carries_the_verdict(launch, entry):
    job = launch(entry, "hangs.different_operations", options={"hang_timeout": 200})
    assert job.end() == 1
    [error] = job.events("error")
    verdict = f"rank 0 is in all_reduce at {at('one reduces')}, "
    verdict += f"rank 1 in broadcast at {at('one broadcasts')}"
    assert error["kind"] == "TimeoutError"
    assert f"deadlock: {verdict}\n" in error["text"]
    assert job.report["exit_status"] == 124


@pytest.mark.waits
@pytest.mark.parametrize("how", ["group", long("call")])
def test_a_cycle_that_a_timeout_will_soon_break_is_no_deadlock(launch, how):
    job = launch("cli", "hangs.recovers_at_its_timeout", env={**STOPS, "JOB_HOW": how})
    assert (job.end(), job.err) == (0, ""), job


def test_uneven_batches_under_ddp(launch):
    job = launch("cli", "hangs.uneven_ddp", env=STOPS)
    assert job.end() == 124, job
    after, backward = at("after the epoch"), at("the last backward")
    assert waits(job) == {0: ("barrier", after, [1]), 1: (None, backward, [0])}


@pytest.mark.sim
@pytest.mark.parametrize("how", ["", "destroys"])
def test_a_wait_for_a_rank_that_has_finished_is_a_deadlock(launch, sim, how):
    env = {**sim, **STOPS, "JOB_BACKEND": "nccl", "JOB_HOW": how}
    job = launch("cli", "hangs.runs_out_of_batches", 3, env=env)
    assert job.end() == 124, job
    assert job.report["cause"]["rank"] == 1
    assert waits(job) == dict.fromkeys([0, 2], ("all_reduce", at("one batch too many"), [1]))
    assert "deadlock: rank 1 left early, while ranks 0 and 2 wait in all_reduce" in job.err


@pytest.mark.parametrize(
    ("entry", "who", "how"),
    [
        ("cli", 0, ""),
        ("cli", 1, "destroys"),
        ("cli", 1, "_exit"),
        ("cli", 2, "works on"),
        ("start", 1, ""),
    ],
)
def test_on_gloo_the_rank_that_left_early_is_the_cause_and_not_its_peers(launch, entry, who, how):
    env = {"JOB_WHO": str(who), "JOB_HOW": how}
    job = launch(entry, "hangs.runs_out_of_batches", 3, env=env)
    assert job.end() == 1, job
    assert (job.report["cause"]["kind"], job.report["cause"]["rank"]) == ("failure", who), job
    line = rf"rank {who} left early, while rank \d was in all_reduce at {at('one batch too many')}"
    assert re.fullmatch(f"nccl_spawn: {line}", job.err.splitlines()[-1]), job


@pytest.mark.parametrize("how", ["early", "late"])
def test_so_is_one_whose_message_was_not_the_last_thing_asked_for(launch, how):
    job = launch("cli", "hangs.awaits_a_message_of_one_that_left", 3, env={"JOB_HOW": how})
    assert job.end() == 1, job
    assert "rank 2 left early, while rank 1 was in recv from rank 2" in job.err, job


def test_a_peer_that_it_has_left_in_backward_was_in_ddps_work(cli):
    job = cli("""
        import torch, torch.distributed as dist
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        for _ in range(3 + dist.get_rank()):
            model(torch.ones(1)).backward()
        dist.destroy_process_group()
    """)
    assert job.end() == 1
    assert "rank 0 left early, while rank 1 was in DDP's gradient reduction" in job.err, job


@pytest.mark.parametrize("who", [0, 1])
def test_a_rank_that_exits_before_the_first_group_is_named(launch, backend, who):
    env = {**backend, **STOPS, "JOB_WHO": str(who), "NCCL_SPAWN_SHUTDOWN_TIMEOUT": "6"}
    job = launch("cli", "hangs.never_joins", 3, env=env)
    assert job.end() == 124, job
    assert job.report["cause"]["rank"] == who
    assert f"deadlock: rank {who} left early" in job.err


def test_an_error_whose_clean_up_is_stuck_is_the_cause(launch, backend):
    job = launch("cli", "hangs.hides_its_error", env={**backend, **STOPS})
    assert job.end() == 124, job
    assert "deadlock: rank 1 is stuck while it handles ValueError: the loss is nan\n" in job.err
    assert job.err.endswith('raise ValueError("the loss is nan")\nValueError: the loss is nan\n')
    assert job.report["cause"]["rank"] == 1
    assert waits(job)[1] == ("barrier", at("in its finally"), [0])


@pytest.mark.parametrize("entry", ["cli", "start"])
def test_ctrl_c_shows_that_error_even_before_a_verdict(launch, backend, entry):
    job = launch(entry, "hangs.hides_its_error", env=backend).wait_for("blocked")
    job.signal_group(SIGINT)
    assert job.end(STOPPING) == 130, job
    assert "rank 1 got stuck while handling this error:\n" in job.err
    assert job.report["ranks"][1]["traceback"].endswith("ValueError: the loss is nan\n")


@pytest.mark.parametrize(
    ("work", "signum"), [("all_receive", SIGINT), ("with_own_handler", SIGTERM)]
)
def test_a_proven_deadlock_is_freed_without_waiting_for_the_grace(launch, backend, work, signum):
    flags = ["--shutdown-timeout=200"]
    job = launch("cli", f"hangs.{work}", flags=flags, env=backend).wait_for_output("deadlock")
    job.signal(signum)
    assert job.end(STOPPING) == 128 + signum, job
    assert job.ranks("finally") == [0, 1]


@pytest.mark.sim
@pytest.mark.parametrize("how", ["send", "recv"])
def test_a_stop_sees_a_rank_that_is_stranded_in_an_nccl_message(launch, sim, how):
    env = {**sim, "JOB_BACKEND": "nccl", "JOB_HOW": how, "NCCL_SPAWN_SHUTDOWN_TIMEOUT": "200"}
    job = launch("cli", "hangs.sends_to_one_that_left", env=env).wait_for("blocked", 1)
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143, job
    assert "since it waits for a peer that will never come" in job.err
    assert job.ranks("finally") == [0, 1]


@pytest.mark.parametrize(
    "how",
    ["kept", "dropped", "native", "half noted", "groups", "first use", "half made", "messages"],
)
def test_a_deadlock_that_the_stop_itself_brings_about_does_not_cost_the_grace(launch, how):
    env = {"JOB_HOW": how, "NCCL_SPAWN_SHUTDOWN_TIMEOUT": "200"}
    job = launch("cli", "hangs.deadlocks_in_its_clean_up", env=env).wait_for("ready")
    job.signal_group(SIGINT)
    assert job.end(STOPPING) == 130, job
    assert "since it waits for peers that cannot move either" in job.err
    assert job.ranks("finally") == [0, 1]


def test_a_clean_up_is_not_cut_for_a_peer_that_has_yet_to_be_freed(launch):
    flags = ["--abort-after=3"]
    job = launch("cli", "hangs.cleans_up_with_one_that_is_freed_first", flags=flags)
    job.wait_for("blocked", 1).signal_group(SIGINT)
    assert job.end(STOPPING) == 130, job
    assert job.ranks("saved") == [0, 1], job


@pytest.mark.waits
def test_honest_waits_get_no_verdict(launch, backend):
    job = launch("cli", "hangs.honest", env=backend)
    assert job.end() == 0, job
    assert len(job.events("passed")) == 2 * 7
    assert "nccl_spawn" not in job.err


@pytest.mark.parametrize("how", ["queued", "callback", "process", "pool", "scheduled", "server"])
def test_work_that_a_pool_has_yet_to_do_may_break_the_cycle(launch, how):
    job = launch("cli", "hangs.leaves_it_to_a_pool", env={"JOB_HOW": how})
    assert job.end() == 0, job
    assert "nccl_spawn" not in job.err


def test_the_thread_that_stands_in_the_way_of_a_verdict_is_shown(launch):
    job = launch("cli", "hangs.beside_a_prefetcher", flags=["--hang-timeout=8"])
    assert job.end() == 124, job
    assert "rank 0 waits in recv from rank 1; rank 1 has not sent it and is at" in job.err
    assert "in prefetch" in job.err and "deadlock" not in job.err


def test_the_headline_names_both_sides_when_ddp_is_a_bucket_ahead(launch):
    job = launch("cli", "hangs.skips_a_backward_of_two_buckets", env=STOPS)
    assert job.end() == 124, job
    assert re.search(r"deadlock: rank 0 is in barrier at \S+, rank 1 in DDP's gradient", job.err)


def test_under_run_the_verdict_has_the_closures_file(python):
    job = python("""
        import nccl_spawn, torch, torch.distributed as dist
        def work(rank):
            dist.init_process_group("gloo")
            dist.recv(torch.ones(1), 1 - rank)
        nccl_spawn.run(work, nprocs=2, hang_timeout=200)
    """)
    assert job.end() == 1
    assert "in recv from rank 1 at script.py:5" in job.err


def test_an_earlier_attempt_keeps_the_error_behind_its_hang(launch):
    job = launch("cli", "hangs.hides_its_error", flags=["--max-restarts=1"], env=STOPS)
    assert job.end() == 124, job
    assert job.report["attempts"][0]["traceback"].endswith("ValueError: the loss is nan\n")


def test_watching_sends_no_signal(launch):
    job = launch("cli", "hangs.counts_its_signals").wait_for_output("deadlock")
    assert not job.events("signal")
    job.signal(SIGCONT, job.rank_pid(0))
    job.wait_for("signal", 1)


@pytest.mark.waits
def test_a_stall_gets_one_line_for_each_place(launch):
    job = launch("cli", "hangs.stalls", 8).wait_for("ready", 8)
    job.signal(SIGSTOP, job.rank_pid(5))
    job.until(lambda: job.err.count("\n") >= 4, "four lines", 200)
    job.signal(SIGCONT, job.rank_pid(5))
    job.release()
    assert job.end() == 0, job
    *lines, unexplained = sorted(job.err.splitlines())
    assert re.match(
        r"nccl_spawn: rank 6 .* s in monitored_barrier at .*, perhaps for ", unexplained
    )
    endings = [
        r"1, which is at hangs.py:\d+ and using the CPU",
        r"3, which is not answering, likely with the GIL held .* and not using the CPU",
        r"5, which is not answering .* and paused",
    ]
    for rank, line, ending in zip([0, 2, 4], lines, endings, strict=True):
        start = rf"nccl_spawn: rank {rank} has waited 1\d\d s in \w+.* at hangs.py:\d+ for rank "
        assert re.fullmatch(start + ending, line)


@pytest.mark.parametrize("work", ["ddp.skips_a_collective", "hangs.holds_the_gil_for_good"])
def test_the_hang_timeout_stops_a_stall_and_does_not_call_it_a_deadlock(launch, work):
    job = launch("cli", work, flags=["--hang-timeout=8"])
    assert job.end() == 124, job
    assert job.err.startswith("nccl_spawn: no operation has begun or ended for 8 s\n")
    assert "deadlock" not in job.err
    assert ("rank 1 does not answer" in job.err) == ("gil" in work)
    cause = job.report["cause"]
    assert (cause["kind"], cause["deadlock"], cause["rank"]) == ("hang", False, 1)


@pytest.mark.waits
def test_the_hang_timeout_spares_a_job_that_moves_or_has_no_group_yet(launch, backend):
    job = launch("cli", "hangs.keeps_moving", flags=["--hang-timeout=6"], env=backend)
    assert job.end() == 0, job


def test_a_hang_is_restarted_and_the_report_lists_the_attempt(launch):
    job = launch("cli", "hangs.only_at_first", flags=["--max-restarts=1"], env=STOPS)
    assert job.end() == 0, job
    [attempt] = job.report["attempts"]
    assert (attempt["cause"]["kind"], attempt["exit_status"]) == ("hang", 124)
    assert (job.report["cause"]["kind"], job.report["restarts"]) == ("success", 1)


def test_every_node_gets_the_verdict(node, backend):
    env = {**backend, **STOPS}
    jobs = [node(n, "static", "hangs.cycle_of_groups", nodes=3, env=env) for n in range(3)]
    for job in jobs:
        assert job.end() == 124, job
        assert waits(job) == DEADLOCKS["cycle_of_groups"]
        assert job.err.count("nccl_spawn: deadlock: ranks 0, 1 and 2 wait for each other\n") == 1


def test_a_rank_that_left_early_is_found_on_another_node(node):
    jobs = [node(n, "static", "hangs.runs_out_of_batches") for n in range(2)]
    for job in jobs:
        assert job.end() == 1, job
        assert job.report["cause"]["rank"] == 1


@pytest.mark.clients
def test_under_lightning_two_ranks_fit_on_a_screen(cli):
    needs("lightning")
    job = cli(
        """
        import lightning, torch

        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.layer = torch.nn.Linear(1, 1)

            def training_step(self, batch, index):
                if self.global_rank == 1 and index == 2:
                    self.trainer.strategy.barrier()
                return self.layer(batch).sum()

            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)

        trainer = lightning.Trainer(devices=2, accelerator="cpu", logger=False, max_epochs=1)
        trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(20, 1), num_workers=1))
        """,
        "--hang-timeout=200",
        "--preload=lightning",
    )
    assert job.end() == 124, job
    verdict = job.err.partition("nccl_spawn: deadlock: ")[2].partition("nccl_spawn: ")[0]
    assert "rank 1 in barrier at script.py:11" in verdict
    assert len(verdict.splitlines()) < 24


def test_help_mentions_the_signal(spawn):
    job = spawn([*CLI, "--h"])
    assert job.end() == 0
    assert "kill -URG" in job.out and "--hang-timeout" in job.out


@pytest.mark.parametrize("value", ["0", "-1", "soon"])
def test_a_bad_hang_timeout_is_refused(spawn, value):
    job = spawn(command("cli", "plain.waits", flags=[f"--hang-timeout={value}"]))
    assert job.end() == 2
    assert re.search("hang.timeout must be", job.err) and not job.events()


def test_a_gather_is_known_also_where_it_has_no_output(cli):
    script = """
        import ddp, events, torch, torch.distributed as dist
        ddp.init()
        dist.gather(torch.ones(1), dst=0) if events.rank else dist.barrier()
    """
    assert (job := cli(script, env=STOPS)).end() == 124, job
    assert "rank 1 in gather at script.py" in job.err, job
