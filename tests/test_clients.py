"""Lightning, Accelerate and Hugging Face's Trainer under the command line."""

from signal import SIGINT, SIGKILL, SIGTERM

import pytest

from harness import STOPPING, needs

pytestmark = pytest.mark.clients
each_library = pytest.mark.parametrize("library", ["lightning", "accelerate", "transformers"])


@pytest.fixture
def train(launch):
    def start(library, steps, **env):
        needs(library)
        env |= {"JOB_STEPS": str(steps), "HF_HUB_OFFLINE": "1", "CUDA_VISIBLE_DEVICES": ""}
        return launch("cli", f"clients.{library}", env=env).wait_for("ready")

    return start


@each_library
def test_it_trains_to_the_end(train, library):
    job = train(library, 16)
    assert job.end() == 0, job
    assert job.ranks("returned") == [0, 1]
    assert "nccl_spawn:" not in job.err


@each_library
@pytest.mark.parametrize("signum", [SIGINT, SIGKILL])
def test_it_stops_and_leaves_nothing(train, library, signum):
    job = train(library, 10**6)
    job.signal_group(signum)
    assert job.end(STOPPING) == 128 + signum, job
    assert "killed" not in job.err


def test_lightnings_own_checkpoint_on_sigterm_completes(train):
    import torch

    job = train("lightning", 10**6, JOB_AWAITS_SIGTERM="1")
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143, job
    assert torch.load(job.folder / "on_exception.ckpt", weights_only=False)["global_step"] >= 2
