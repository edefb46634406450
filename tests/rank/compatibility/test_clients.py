"""Lightning, Accelerate and Hugging Face's Trainer under the command line, and patch_torch()."""

from signal import SIGINT, SIGKILL, SIGTERM

import pytest

from harness import STOPPING
from harness.marks import needs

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


@pytest.mark.parametrize("library", ["lightning", "accelerate"])
@pytest.mark.parametrize("ending", ["success", "SIGKILL"])
def test_a_library_that_calls_torchs_launcher_gets_ours(python, library, ending):
    needs(library)
    code = f"""
        import clients, {library}, nccl_spawn

        if __name__ == "__main__":
            nccl_spawn.patch_torch()
            if {library!r} == "lightning":
                clients.lightning(0, "ddp_spawn")
            else:
                accelerate.debug_launcher(clients.accelerate, (0,))
    """
    steps = 16 if ending == "success" else 10**6
    job = python(code, env={"JOB_STEPS": str(steps), "NCCL_SPAWN_REPORT": "report.json"})
    job.wait_for("ready")
    if ending == "success":
        assert job.end() == 0, job
        assert [rank["end"] for rank in job.report["ranks"]] == ["finished"] * 2
    else:
        job.signal(SIGKILL)
        assert job.end(STOPPING) == 137


def test_lightnings_own_checkpoint_on_sigterm_completes(train):
    import torch

    job = train("lightning", 10**6, JOB_AWAITS_SIGTERM="1")
    job.signal(SIGTERM)
    assert job.end(STOPPING) == 143, job
    assert torch.load(job.folder / "on_exception.ckpt", weights_only=False)["global_step"] >= 2
