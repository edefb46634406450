"""A stop tears neither an optimizer's update nor a file."""

import os
import stat
import subprocess
import sys
import zipfile
from signal import SIGKILL, SIGTERM

import pytest

from harness import CLI, STOPPING, command
from harness.faults import ctrl_c, kill_launcher, release, sigterm
from harness.marks import ONE_ENTRY, TORCH, needs, peer

FILES = {"savez": "checkpoint.npz", "np.save": "checkpoint.npy"}
LONG_GRACE = {"NCCL_SPAWN_SHUTDOWN_TIMEOUT": "150"}


@pytest.fixture
def alone(launch):
    def start(workload, how, entry="cli", grace=150, **env):
        env = {"JOB_HOW": how, "NCCL_SPAWN_SHUTDOWN_TIMEOUT": grace, **env}
        return launch(entry, f"whole_files.{workload}", 1, env=env)

    return start


def stop_inside(job, stop):
    stop(job.wait_for("inside", 1))
    release(job)
    return job.end(STOPPING)


def is_whole(path):
    """Whether it holds the new state, to its end."""
    data = path.read_bytes()
    if zipfile.is_zipfile(path):
        with zipfile.ZipFile(path) as archive:
            return any(name.endswith(("new.npy", "/version")) for name in archive.namelist()) and (
                b"new" in data
            )
    return b"new" in data or data.endswith(b"\xf0?")  # NumPy's 1.0


def litter(folder):
    return [each.name for each in folder.rglob(".*")]


@pytest.mark.parametrize(
    ("how", "stop", "status"),
    [
        ("Adam", sigterm, 143),
        ("Adam", ctrl_c, 130),
        ("own", sigterm, 143),
        ("uninitialised", ctrl_c, 130),
        ("hook", sigterm, 143),
        ("closure", ctrl_c, 130),
        ("compiled", sigterm, 143),
        ("own, handler saves", sigterm, 143),
        ("own, handler exits", sigterm, 143),
        ("closure, handler exits", sigterm, 143),
    ],
)
def test_an_update_ends_first(alone, how, stop, status):
    job = alone("updates", how)
    assert stop_inside(job, stop) == status
    assert [event["weights"] for event in job.events("saved")] == [[1, 1]], job
    assert not job.events("went on"), job


@pytest.mark.parametrize("how", ["makes progress", "is stuck"])
def test_an_update_that_outlasts_the_grace_is_interrupted_and_not_saved_if_half_done(alone, how):
    job = alone("update_never_ends", how, grace=10)
    assert stop_inside(job, sigterm) == 143
    assert (b"old" in (job.folder / "checkpoint").read_bytes()) == (how == "makes progress"), job
    assert ("not saved: optimizer.step() could not end" in job.err) == (how == "makes progress"), (
        job
    )


def test_a_long_lbfgs_is_interrupted_late_and_can_be_saved(alone):
    job = alone("lbfgs_never_ends", "", grace=10)
    assert stop_inside(job, ctrl_c) == 130
    assert is_whole(job.folder / "checkpoint"), job
    assert ", in optimizer.step()." in job.err


def test_an_update_that_zero_could_not_share_is_not_saved(launch):
    job = launch("cli", "whole_files.zero_loses_its_peer")
    assert job.end() == 3
    assert b"old" in (job.folder / "checkpoint").read_bytes(), job


@pytest.mark.skipif(TORCH < (2, 13), reason="calls a private function of torch's")
def test_the_exception_is_not_lost_in_a_guard_of_dynamos(alone):
    job = alone("is_in_a_guard", "")
    assert stop_inside(job, sigterm) == 143
    assert job.ranks("finally") == [0], job


@pytest.mark.parametrize("how", ["sleeps", "deadlocks", "own, deadlocks"])
def test_a_stuck_closure_is_freed(launch, how):
    job = launch("cli", "whole_files.closure_is_stuck", env={"JOB_HOW": how, **LONG_GRACE})
    ctrl_c(job.wait_for("inside"))
    assert job.end(STOPPING) == 130
    assert job.ranks("finally") == [0, 1], job


@pytest.mark.parametrize(
    ("how", "stop"),
    [
        *((each, sigterm) for each in ["torch", "savez", "np.save", "safetensors", "open file"]),
        ("legacy", ctrl_c),
        ("torch, on a daemon thread", sigterm),
        ("torch, holds the GIL", sigterm),
        ("savez, handler exits", sigterm),
    ],
)
def test_a_save_ends_first(alone, how, stop):
    job = alone("saves", how)
    assert stop_inside(job, stop) in (130, 143)
    assert is_whole(job.folder / FILES.get(how.partition(",")[0], "checkpoint")), job
    assert (job.ranks("finally"), job.events("went on")) == ([0], []), job


def test_a_function_that_was_imported_before_the_fork_is_covered(launch):
    env = {"JOB_HOW": "savez"}
    job = launch("start", "whole_files.saves", 1, options={"start_method": "fork"}, env=env)
    assert stop_inside(job, sigterm) == 143
    assert is_whole(job.folder / "checkpoint.npz"), job


def test_a_handler_does_not_wait_for_a_save(alone):
    job = alone("saves", "torch, endless, handler exits")
    sigterm(job.wait_for("inside", 1))
    job.wait_for("handled", 1).signal(SIGKILL, job.rank_pid(0))
    assert job.end(STOPPING) == 143


def test_an_archive_that_outlasts_the_grace_does_not_load(alone):
    job = alone("saves", "savez, endless", grace=10)
    assert stop_inside(job, sigterm) == 143
    assert [event["kind"] for event in job.events("caught")] == ["SystemExit"], job
    assert not zipfile.is_zipfile(job.folder / "checkpoint.npz")
    assert "its save is interrupted" in job.err


def with_an_old_file(job, name="checkpoint"):
    (old := job.wait_for("ready", 1).folder / name).write_text("old")
    return old


@pytest.mark.parametrize(
    "writer",
    [
        "torch",
        "legacy",
        "savez",
        "np.save",
        "safetensors",
        "open file",
        "pickle",
        "text",
        "held open",
    ],
)
def test_a_save_that_is_killed_leaves_the_old_file(alone, writer):
    job = alone("saves_in_finally", f"{writer}, endless", grace=4)
    old = with_an_old_file(job, FILES.get(writer, "checkpoint"))
    sigterm(job)
    assert job.wait_for("inside", 1).end(STOPPING) == 143
    assert (old.read_text(), litter(job.folder)) == ("old", [])


@pytest.mark.parametrize("entry", ONE_ENTRY)
def test_so_does_one_whose_launcher_is_killed(alone, entry):
    job = alone("saves_in_finally", "torch, endless", entry)
    old = with_an_old_file(job)
    kill_launcher(job)
    job.wait_for("inside", 1).end(STOPPING)
    assert (old.read_text(), litter(job.folder)) == ("old", [])


@pytest.mark.parametrize(
    "writer", ["torch", "savez", "pickle", "pickle, exits", "text", "never closed"]
)
def test_the_new_file_takes_the_old_ones_place_and_mode_behind_a_link(alone, writer):
    job = alone("saves_in_finally", writer)
    (job.wait_for("ready", 1).folder / "blobs").mkdir()
    (old := with_an_old_file(job, "blobs/1")).chmod(0o640)
    (link := job.folder / FILES.get(writer, "checkpoint")).symlink_to("blobs/1")
    sigterm(job)
    assert job.end(STOPPING) == 143
    assert link.is_symlink() and is_whole(old), job
    assert (stat.S_IMODE(old.stat().st_mode), litter(job.folder)) == (0o640, [])


@pytest.mark.parametrize("launcher", ["cli", peer("torchrun")])
@pytest.mark.parametrize("writer", ["torch", "savez"])
def test_with_no_stop_a_file_is_written_in_place(alone, launcher, writer):
    job = alone("saves_in_finally", writer, launcher)
    before = (old := with_an_old_file(job, FILES.get(writer, "checkpoint"))).stat().st_ino
    release(job)
    assert job.end() == 0
    assert is_whole(old) and old.stat().st_ino == before


def test_a_file_that_the_script_holds_open_to_write_is_written_in_place(alone):
    with_an_old_file(job := alone("saves_in_finally", "held open, to write"))
    sigterm(job)
    assert job.end(STOPPING) == 143
    assert [event["is_new"] for event in job.events("read back")] == [True], job


def test_safetensors_treats_a_link_as_it_does_with_no_stop(alone):
    jobs = [alone("saves_in_finally", "safetensors") for _ in range(2)]
    for job, end in zip(jobs, (release, sigterm), strict=True):
        (job.folder / "checkpoint").symlink_to(with_an_old_file(job, "earlier"))
        end(job)
    assert [job.end(STOPPING) for job in jobs] == [0, 143]
    assert len({(job.folder / "earlier").read_bytes() for job in jobs}) == 1


@pytest.mark.clients
@pytest.mark.parametrize("how", ["save_pretrained", "save_state"])
def test_a_librarys_files_are_all_written(alone, how):
    needs("transformers"), needs("accelerate")
    job = alone("saves_through_a_library", how)
    assert stop_inside(job, sigterm) == 143
    last = "model.safetensors" if how == "save_pretrained" else "random_states_0.pkl"
    assert (job.folder / "checkpoint" / last).exists() and not job.events("went on"), job


def test_a_stop_does_not_change_the_bytes(alone):
    jobs = [alone("saves_in_finally", "torch").wait_for("ready", 1) for _ in range(2)]
    release(jobs[0]), sigterm(jobs[1])
    assert [job.end(STOPPING) for job in jobs] == [0, 143]
    plain, stopped = (job.folder / "checkpoint" for job in jobs)
    assert plain.read_bytes() == stopped.read_bytes()
    assert plain.stat().st_mode == stopped.stat().st_mode


def test_a_pipe_is_written_to_as_it_is(alone):
    job = alone("saves_in_finally", "legacy").wait_for("ready", 1)
    os.mkfifo(pipe := job.folder / "checkpoint")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    sigterm(job)
    assert job.end(STOPPING) == 143
    assert pipe.is_fifo() and b"new" in os.read(reader, 4096), job
    os.close(reader)


def test_so_is_standard_output(alone):
    job = alone("saves_in_finally", "legacy", JOB_PATH="/dev/stdout").wait_for("ready", 1)
    before = (job.folder / "out").stat().st_ino
    sigterm(job)
    assert job.end(STOPPING) == 143
    assert "new" in job.out and (job.folder / "out").stat().st_ino == before


def test_a_missing_folder_is_torchs_own_error(alone):
    job = alone("saves_in_finally", "torch", JOB_PATH="nowhere/checkpoint").wait_for("ready", 1)
    sigterm(job)
    assert job.end(STOPPING) == 143
    assert "Parent directory nowhere does not exist" in job.err


MOUNTS = {
    "read-only folder": "mount --bind real disk/checkpoint; mount --rbind -o ro disk disk",
    "mounted file": "mount --bind real disk/checkpoint",
    "room for one": "mount -t tmpfs -o size=64k none disk; head -c 64k /dev/zero > disk/checkpoint",
}


@pytest.mark.parametrize("case", MOUNTS)
def test_where_no_second_file_can_be_made_the_save_is_kept(spawn, case):
    if subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode:
        pytest.skip("needs root, for a mount namespace")
    script = f"mkdir disk; touch real disk/checkpoint; {MOUNTS[case]}"
    script += '; "$@"; cp disk/checkpoint kept'
    argv = ["unshare", "-m", "sh", "-c", script, "sh"]
    argv += command("cli", "whole_files.saves_in_finally", 1)
    job = spawn(argv, env={"JOB_HOW": "torch", "JOB_PATH": "disk/checkpoint"}).wait_for("ready", 1)
    job.signal(SIGTERM, job.rank_pid(0))
    assert job.end(STOPPING) == 0, job
    assert job.ranks("saved") == [0] and is_whole(job.folder / "kept"), job


@pytest.mark.skipif(TORCH < (2, 6), reason="this torch cannot compile around torch.save")
def test_the_functions_look_as_they_did(spawn, write):
    script = write("""
        import inspect, pickle, numpy, torch
        for each in (torch.save, numpy.save, numpy.savez):
            print(each.__name__, inspect.signature(each), len(inspect.getsource(each)))
            assert pickle.loads(pickle.dumps(each)) is each
        compiled = torch.compile(lambda x: torch.save(x + 1, "file") or x * 2, backend="eager")
        print(compiled(torch.ones(1)), torch.load("file"))
    """)
    ours, plain = spawn([*CLI, script]), spawn([sys.executable, script])
    assert (ours.end(), ours.out, ours.err) == (plain.end(), plain.out, plain.err)
    assert ours.status == 0
