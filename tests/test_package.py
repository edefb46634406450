"""The package's shape, and the README's claims."""

import re

import pytest

import nccl_spawn

from harness import CLI, ROOT


def test_the_public_surface():
    names = ["LeakError", "aborted", "patch_torch", "run", "should_stop", "shutdown", "start"]
    assert nccl_spawn.__all__ == names
    assert all(callable(getattr(nccl_spawn, name)) for name in nccl_spawn.__all__)


@pytest.mark.cold
def test_using_it_does_not_import_torch(python):
    job = python(
        "import sys; from nccl_spawn import *; shutdown(); assert 'torch' not in sys.modules"
    )
    assert job.end() == 0, job


def general(text):
    """Without what differs between machines: pids, folders, torch's lines and Python's marks."""
    text = re.sub(r' *File "[^"]*/torch/.*\n.*\n| *[~^]+\n|.*(Warning|warn\(|cpu = ).*\n', "", text)
    text = re.sub(r'File "[^"]*/', 'File "', text)
    text = re.sub(r".* lost contact with a peer.*\n", "", text)  # unless our signal is first
    text = re.sub(r"nccl_spawn: waiting up to.*\n", "", text)  # on a slow machine
    text = re.sub(r"nccl_spawn: rank \d: cut Gloo.*\n", "", text)  # in any order
    text = re.sub(r"waited \d+ s|\[\d frames of torch.*", "", text)
    return re.sub(r"pid \d+", "pid N", text)


@pytest.mark.parametrize("fault", ["crash", "hang", "deadlock"])
@pytest.mark.waits
def test_the_readmes_output_is_real(spawn, fault):
    pattern = rf"\$ nccl-spawn (.*examples/faults.py {fault})\n((?:.*\n)*?)```"
    command, shown = re.search(pattern, (ROOT / "README.md").read_text()).groups()
    arguments = [ROOT / word if word.endswith(".py") else word for word in command.split()]
    job = spawn([*CLI, *arguments])
    told = job.standstill() if fault == "hang" else (job.end(), job.err)[1]
    assert general(told) == general(shown)
