"""`nccl-jobs show REPORT.json`. Each file in reports/ is from the release that it names."""

import json
import subprocess

import pytest

from harness import JOBS, TESTS

REPORTS = TESTS / "jobs/reports"


def show(*argv):
    return subprocess.run([*JOBS, "show", *argv], capture_output=True, text=True, timeout=180)


@pytest.mark.parametrize("release", ["51431f8", "c6eb8fd"])
def test_an_earlier_releases_report_is_read(release):
    path = REPORTS / f"{release}.json"
    story = show(path).stdout
    assert story.endswith("  ValueError: the loss is nan\n") and "exit status 1\n" in story
    assert ("rank 0 waited for rank 1 in recv at train.py:4" in story) == (release == "c6eb8fd")
    assert json.loads(show("--json", path).stdout) == json.loads(path.read_text())


def test_each_attempt_has_its_cause_and_its_picture(launch):
    job = launch("cli", "hangs.only_at_first", flags=["--max-restarts=1", "--hang-timeout=200"])
    assert job.end() == 0
    first, _, second = show(job.folder / "report.json").stdout.partition("attempt 2 of 2")
    assert "stopped at a hang" in first and "# both receive" in first
    assert "every rank finished" in second and "recv" not in second


@pytest.mark.parametrize(
    ("text", "error"),
    [
        (None, "neither a job nor a readable file"),
        ("", "not a whole report"),
        ('{"format_version": 1, "times": []}', "not a whole report"),
        ('{"format_version": 2}', "needs a newer nccl_spawn"),
    ],
)
def test_what_is_no_report_is_refused(tmp_path, text, error):
    text is None or (tmp_path / "r.json").write_text(text)
    done = show(tmp_path / "r.json")
    assert (done.returncode, done.stdout) == (2, "") and error in done.stderr


def test_its_text_stays_text(tmp_path):
    report = json.loads((REPORTS / "c6eb8fd.json").read_text())
    report["cause"]["text"] = "\x1b[2J"
    (tmp_path / "r.json").write_text(json.dumps(report))
    assert r"\x1b[2J" in show(tmp_path / "r.json").stdout
