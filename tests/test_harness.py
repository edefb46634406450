"""What the other tests rely on: the warm start, and ports of their own."""

import os
import sys
from unittest import mock

import pytest

from harness import free_port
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


def test_a_port_that_is_not_yet_in_use_is_not_given_out_again():
    draws = [os.urandom(2) for _ in range(50)]
    ports = set()
    for _ in range(2):
        with mock.patch("os.urandom", side_effect=draws):
            ports.add(free_port())
    assert len(ports) == 2
