"""Which tests run: by what is installed, and by what is asked for."""

import re
from importlib.metadata import version
from importlib.util import find_spec

import pytest

TORCH = tuple(map(int, re.findall(r"\d+", version("torch"))[:2]))  # without the cost of its import


def peer(*values):
    """A test's parameters for a run of torch's own launcher, which `pytest -m peer` makes."""
    return pytest.param(*values, marks=pytest.mark.peer)


def long(*values):
    """A test's parameters that add little to its others, and are left to `pytest -m long`."""
    return pytest.param(*values, marks=pytest.mark.long)


def rounds(few, many):
    """For a test that repeats something to meet a race. `pytest -m long` makes the long run."""
    return pytest.mark.parametrize("rounds", [few, long(many)])


def needs(module):
    if not find_spec(module):
        pytest.skip(f"needs {module}, from the `clients` extra")


def needs_backend(name):
    if name != "nccl" and TORCH < (2, 14):
        pytest.skip(f"{name} came with torch 2.14")


# For what the ranks do alike, whichever way they were started.
ONE_ENTRY = ["cli", long("start")]
