"""--tee, --redirects and readers that misbehave."""

import os
import re
from signal import SIGTERM

import pytest

from harness import CLI, STOPPING

pytestmark = pytest.mark.cold
TEE = "--tee=3", "--log-dir=logs"
FLOOD = """
    import events
    with events.clean_up():
        events.emit("ready")
        try:
            for _ in range(500):
                print("x" * 100_000)
            events.emit("flooded")
            events.idle()
        finally:
            print("y" * 100_000)
"""


def log(job, rank, name):
    [path] = job.folder.glob(f"logs/*/attempt_0/{rank}/{name}.log")
    return path.read_bytes()


def test_by_default_ranks_have_the_launchers_own_streams(cli):
    job = cli("import os; assert os.path.samefile('/dev/stdout', 'out')")
    assert job.end() == 0


def test_lines_carry_their_rank_and_are_not_torn(cli):
    job = cli(
        """
        import events, os
        for number in range(300):
            for piece in (b"%d " % number, b"%d" % events.rank * 5000, b"\\xff\\n"):
                os.write(1, piece)
        """,
        *TEE,
    )
    assert job.end() == 0
    shown = (job.folder / "out").read_bytes().splitlines()
    for rank in (0, 1):
        lines = [b"%d %s\xff" % (number, b"%d" % rank * 5000) for number in range(300)]
        prefix = b"[default%d]:" % rank
        whole = [each for each in shown if each.startswith(prefix) and each.endswith(b"\xff")]
        assert whole == [prefix + line for line in lines]
        assert log(job, rank, "stdout").splitlines() == lines


def test_progress_bars_move_and_a_line_that_was_broken_into_appears_whole(cli):
    job = cli(
        """
        import events, sys
        if events.rank == 0:
            sys.stdout.write("\\r10%\\r20%")
            events.wait_for("spoke")
            events.wait_for("seen")
            print(" done")
        else:
            events.gate()
            print("hello")
            events.emit("spoke")
        """,
        *TEE,
    )
    job.wait_for_output("20%").release()
    job.wait_for_output("hello")
    with job.events_path.open("a") as events:
        events.write('{"name": "seen"}\n')
    assert job.end() == 0
    assert (job.folder / "out").read_bytes() == (
        b"\r[default0]:10%\r[default0]:20%\n[default1]:hello\n[default0]:20% done\n"
    )


def test_the_last_words_before_a_crash_arrive_before_the_cause(cli):
    job = cli("import os; os.write(2, b'last words'); os.abort()", *TEE, "--nproc=1")
    assert job.end() == 134
    assert re.match(r"\[default0\]:last words\nnccl_spawn: rank 0 .* SIGABRT", job.err)


def test_redirects_and_the_filter(cli):
    script = (
        "import events, sys; print('out', events.rank); print('err', events.rank, file=sys.stderr)"
    )
    job = cli(script, "--log-dir=logs", "--redirects=0:1", "--tee=1:2", "--local-ranks-filter=0")
    assert (job.end(), job.out, job.err) == (0, "", "err 0\n")
    assert (log(job, 0, "stdout"), log(job, 1, "stderr")) == (b"out 0\n", b"err 1\n")


def test_a_traceback_is_in_the_ranks_log_too(cli):
    job = cli("1 / 0", "--log-dir=logs", "--redirects=3", "--nproc=1")
    assert job.end() == 1
    assert log(job, 0, "stderr").endswith(b"ZeroDivisionError: division by zero\n")


@pytest.mark.parametrize("flags", [TEE, ("--shutdown-timeout=1",)], ids=["tee", "direct"])
def test_a_stalled_reader_never_blocks_a_stop(cli, flags):
    read_end, write_end = os.pipe()
    with open(read_end), open(write_end, "w") as pipe:
        job = cli(FLOOD, *flags, stdout=pipe, stderr=pipe).wait_for("ready")
        if flags == TEE:
            job.until(lambda: len(log(job, 0, "stdout") + log(job, 1, "stdout")) > 8e6, "a backlog")
        job.signal(SIGTERM)
        assert job.end(STOPPING) == 143
    assert not job.events("flooded")
    assert job.ranks("finally") == [0, 1] or flags != TEE


def test_a_closed_pipe_never_blocks_a_stop(cli):
    read_end, write_end = os.pipe()
    os.close(read_end)
    with open(write_end, "w") as pipe:
        job = cli(FLOOD, *TEE, stdout=pipe, stderr=pipe).wait_for("flooded")
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143
    assert job.ranks("finally") == [0, 1]


def test_a_slow_reader_loses_nothing_of_a_job_that_succeeds(cli):
    read_end, write_end = os.pipe()
    with open(write_end, "w") as pipe:
        job = cli("import events; print('x' * 500_000); events.emit('done')", *TEE, stdout=pipe)
    job.wait_for("done")
    with pytest.raises(TimeoutError):
        job.end(3)
    with open(read_end) as pipe:
        assert pipe.read().count("x" * 500_000 + "\n") == 2
    assert job.end() == 0


def test_a_full_log_disk_is_a_warning(spawn, write, tmp_path):
    private = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c"]
    mount = "mkdir logs && mount -t tmpfs -o size=64k none logs"
    if spawn([*private, mount]).end() != 0:
        pytest.skip("needs the right to mount a small file system")
    argv = [*CLI, "--nproc-per-node=2", *TEE, write(FLOOD.replace("500", "5"))]
    job = spawn([*private, mount + ' && exec "$@"', "sh", *argv]).wait_for("flooded")
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143
    assert "No space left on device" in job.err
    assert job.out.count("y" * 100_000) == 2


@pytest.mark.parametrize("by_flag", [True, False])
def test_the_prefix_can_be_chosen(cli, by_flag):
    template = "${hostname}/${rank} "
    flags = [f"--log-line-prefix-template={template}"] * by_flag
    env = {"TORCHELASTIC_LOG_LINE_PREFIX_TEMPLATE": "loses" if by_flag else template}
    job = cli("print('hello')", *TEE, *flags, env=env)
    assert job.end() == 0, job
    assert sorted(job.out.splitlines()) == [f"{os.uname().nodename}/{n} hello" for n in (0, 1)]
