"""The warm start, which stands in for exec in most tests."""

import os
import sys

import pytest

from harness.warm import WarmParents


@pytest.mark.parametrize("variable", ["PYTHONDONTWRITEBYTECODE", "PYTHONNOUSERSITE"])
def test_a_spawned_child_runs_with_the_flags_that_a_variable_sets(
    spawn, write, warm_parents, tmp_path, monkeypatch, variable
):
    monkeypatch.setenv(variable, "1")
    script = write("""
        import multiprocessing
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=print, args=["ran"])
            child.start()
            child.join()
    """)
    warm = warm_parents and WarmParents(tmp_path, os.getpid())
    job = spawn([sys.executable, script], warm=warm)
    assert (job.end(), job.out) == (0, "ran\n"), job
