"""The JSON report."""

import json
import re
from signal import SIGTERM

import pytest

from harness import ENTRIES, ROOT, command


def keys(value):
    if isinstance(value, dict):
        return set(value).union(*map(keys, value.values()))
    return set().union(*map(keys, value)) if isinstance(value, list) else set()


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_stop_is_reported_step_by_step_and_as_documented(launch, entry):
    job = launch(entry, "plain.blocked", env={"SECRET": "hunter2"}).wait_for("ready")
    job.signal(SIGTERM)
    job.end()
    report = job.report
    assert (report["format_version"], report["exit_status"]) == (1, 143)
    assert report["cause"] == {
        "kind": "signal",
        "rank": None,
        "signal": "SIGTERM",
        "text": "stopped by SIGTERM",
    }
    times = [at for name, at in report["times"].items() if name != "aborted"]
    assert len(times) == 7
    assert times == sorted(times)
    assert [rank["pid"] for rank in report["ranks"]] == [job.rank_pid(0), job.rank_pid(1)]
    assert "hunter2" not in json.dumps(report)
    assert keys(report) <= set(re.findall(r"`(\w+)`", (ROOT / "docs/report.md").read_text()))


def test_a_success_lists_its_leftovers(launch):
    job = launch("cli", "plain.leaves_a_daemon")
    job.release()
    assert job.end() == 0
    assert job.report["cause"]["kind"] == "success"
    assert [each["command"] for each in job.report["leftovers"]] == ["sleep 100"] * 2


def test_an_earlier_report_stays_whole_until_it_is_replaced(launch, tmp_path):
    (folder := tmp_path / "reports").mkdir()
    (path := folder / "report.json").write_text("earlier")
    job = launch("cli", "plain.waits", flags=[f"--report={path}"]).wait_for("ready")
    with path.open() as opened_before:
        job.release()
        assert job.end() == 0
        assert opened_before.read() == "earlier"
    assert json.loads(path.read_text())["exit_status"] == 0
    assert list(folder.iterdir()) == [path]


@pytest.mark.parametrize("entry", ENTRIES)
def test_a_failed_launch_is_reported(spawn, entry):
    argv = ["prlimit", "--nofile=64", *command(entry, "plain.waits", nprocs=40)]
    job = spawn(argv, env={"NCCL_SPAWN_REPORT": "report.json"})
    job.end()
    assert job.report["cause"]["kind"] == "launch"
    assert job.report["ranks"][39]["end"] == "not_started"
